"""The trainer: `python -m train`."""

from train.openmp import limit_spinning

# Every command imports this package before torch.
limit_spinning()
