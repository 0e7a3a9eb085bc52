"""The ops as Triton kernels. Imported on first use, since Triton may be absent."""
