"""Per-epoch shuffling, with optional undersampling of negatives."""

import math

import torch
from torch import Tensor

from train.data.dataset import Dataset
from train.errors import UserError


class Sampler:
    """Samples each epoch's graphs: every positive, and `negative_fraction` of the others.

    Attributes:
        logit_shift: The increase in log odds that undersampling causes. The loss adds it to the
            model's output, which therefore stays calibrated to the full data.
    """

    def __init__(self, y: Tensor, negative_fraction: float) -> None:
        in_pool = y[:, 0] != 1 if negative_fraction < 1 else torch.ones(len(y), dtype=torch.bool)
        self._positives, self._pool = (~in_pool).nonzero()[:, 0], in_pool.nonzero()[:, 0]
        self._sample_count = math.ceil(negative_fraction * len(self._pool))
        self.logit_shift = (
            math.log(len(self._pool) / self._sample_count) if self._sample_count else 0.0
        )

    def __len__(self) -> int:
        return len(self._positives) + self._sample_count

    def draw_indices(self, generator: torch.Generator) -> Tensor:
        sample = self._pool[
            torch.randperm(len(self._pool), generator=generator)[: self._sample_count]
        ]
        if not len(self._positives):
            return sample
        return torch.cat([self._positives, sample])[torch.randperm(len(self), generator=generator)]


def check_negative_fraction(fraction: float, dataset: Dataset) -> None:
    if fraction < 1 and [target.task for target in dataset.described_targets] != ["binary"]:
        raise UserError(f"--negative-share needs one binary task, which {dataset.name} is not.")
