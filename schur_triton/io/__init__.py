"""Atomic writes, checksummed tensor files, and the disk cache."""
