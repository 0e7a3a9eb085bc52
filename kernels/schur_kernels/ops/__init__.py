"""The public functions, their argument checks and their `torch.library` registrations."""
