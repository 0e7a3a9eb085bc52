"""Graphs, matched batches, and their padding."""
