"""Index structures: CSR lists, row maps between domains, and transfer plans."""
