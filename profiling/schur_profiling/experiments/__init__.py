"""The paper's tables as training runs."""
