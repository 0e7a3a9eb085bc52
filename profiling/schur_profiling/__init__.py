"""Checks and benchmarks."""
