"""The embeddings of vertex and edge features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from schur_kernels.indexing.ragged import compute_offsets
from schur_triton.models.config import ModelConfig

# Up to this many categories, an embedding is a matmul with one-hot rows. Its gradient is then a
# matmul too: one deterministic launch, where a lookup's needs a sort.
_ONE_HOT_CATEGORIES = 512


class FloatEmbedding(nn.Linear):
    """A Linear of the feature `name`, after each column is standardised by `mean` and `std`."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, columns: int, width: int) -> None:
        super().__init__(columns, width)
        self.name = name
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("std", torch.ones(columns))

    def standardise(self, features: Tensor) -> None:
        if len(features) > 1:
            std, mean = torch.std_mean(features, 0)
            self.mean.copy_(mean)
            self.std.copy_(std.where(std > 0, 1))

    def forward(self, features: Tensor, _ranges: object = None) -> Tensor:
        if not len(features):
            return self.weight.T[:0]
        if features.shape[1] != self.in_features:
            raise ValueError(f"{self.name} has {features.shape[1]} columns, not {self.in_features}")
        return super().forward((features.to(self.mean.dtype) - self.mean) / self.std)


def build_embedding(name: str, config: ModelConfig, level: str) -> nn.Module:
    """Returns the embedding of the feature `name`, whose `level` is "vertex" or "edge"."""
    if floats := getattr(config, f"{level}_floats"):
        return FloatEmbedding(name, floats, config.width)
    return CategoryEmbedding(name, getattr(config, f"{level}_types"), config.width)


class CategoryEmbedding(nn.Module):
    """The sum of an embedding for each column of the feature `name`."""

    column_offsets: Tensor

    def __init__(self, name: str, categories: Sequence[int], width: int) -> None:
        super().__init__()
        self.name, self.categories, total = name, tuple(categories), sum(categories)
        self.weight = nn.Parameter(torch.randn(total, width) / len(categories) ** 0.5)
        ptr = compute_offsets(torch.tensor(categories))
        self.register_buffer("column_offsets", ptr[:-1], persistent=False)

    def forward(self, features: Tensor, ranges: list[tuple[float, float]]) -> Tensor:
        """`ranges` holds each column's minimum and maximum, for validation on the host."""
        if not len(features):
            return self.weight[:0]
        self._check_features(features, ranges)
        rows = features + self.column_offsets
        if len(self.weight) > _ONE_HOT_CATEGORIES:
            return nn.functional.embedding(rows, self.weight).sum(1)
        return self.weight.new_zeros(len(rows), len(self.weight)).scatter_(1, rows, 1) @ self.weight

    def _check_features(self, features: Tensor, ranges: list[tuple[float, float]]) -> None:
        if features.is_floating_point() or features.shape[1:] != (len(self.categories),):
            raise ValueError(
                f"{self.name} must be integers of shape [rows, {len(self.categories)}], "
                f"not {features.dtype} of shape {list(features.shape)}"
            )
        for column, ((low, high), count) in enumerate(zip(ranges, self.categories, strict=True)):
            if low < 0 or high >= count:
                raise ValueError(
                    f"column {column} of {self.name} holds {low if low < 0 else high}, "
                    f"but the valid categories are 0 to {count - 1}"
                )
