"""`SchurNet`, with its configuration, its blocks and its file format."""
