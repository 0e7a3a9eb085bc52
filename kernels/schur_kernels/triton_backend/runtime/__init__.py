"""What all kernels share: launching, tiles, problem tables and device functions."""
