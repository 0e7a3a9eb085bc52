"""From graphs or PyG data to matched batches."""
