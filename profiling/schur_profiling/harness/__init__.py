"""Timing, counting and reporting."""
