"""Several ranks, and process pools."""
