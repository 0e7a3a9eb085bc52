"""The device, the backend, and batches that replay as CUDA graphs."""
