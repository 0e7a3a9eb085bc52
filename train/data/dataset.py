"""A data set with its splits and its metric, and its disk cache."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from schur_triton.data.graphs import Graphs
from schur_triton.io.cache import load_or_build
from train.data.splits import SPLITS, split_in_order
from train.tasks.metrics import METRIC_REGISTRY, mean_absolute_error
from train.tasks.scoring import Scorer
from train.tasks.targets import Target, create_default_targets

__all__ = ["Dataset", "mean_absolute_error", "split_in_order"]

SplitGraphs = tuple[Graphs, dict[str, Tensor]]


@dataclass(frozen=True, eq=False)
class Source:
    """The table that a data set was read from.

    Attributes:
        path: The file.
        lines: Each graph's line number, `[graphs]`.
        molecules: Each graph's SMILES, or its title in an SDF.
        skipped: The error message of each skipped row, by line number.
    """

    path: Path
    lines: np.ndarray
    molecules: list[str]
    skipped: dict[int, str]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled graphs with their splits and their evaluation metric.

    Attributes:
        name: The name in logs and results.
        graphs: All splits. `x` and `edge_attr` are categories or floats. NaN in `y` is missing.
        splits: The graph indices of "train", "val" and "test", in the official order if any.
        vertex_types: The number of categories in each column of `x`, or () for floats.
        edge_types: The same for `edge_attr`.
        metric: A key of `train.tasks.metrics.METRIC_REGISTRY`, such as "mae" or "rocauc". It
            selects the training loss, and whether higher scores are better.
        score: Maps a split's `prediction`, `[graphs, outputs]`, and `y`, `[graphs, tasks]`, to its
            score. The default evaluates `metric`, and raises `UserError` if that is undefined.
        targets: The columns of `y`. If empty, each has one output and the loss of `metric`.
        source: The table that the graphs were read from, if any.
        groups: A key for each graph, `[graphs]`. Graphs with equal keys stay in one fold.
    """

    name: str
    graphs: Graphs
    splits: dict[str, Tensor]
    vertex_types: tuple[int, ...]
    edge_types: tuple[int, ...]
    metric: str
    score: Callable[[Tensor, Tensor], float] = field(default_factory=Scorer)
    targets: tuple[Target, ...] = ()
    source: Source | None = None
    groups: Tensor | None = None

    def __post_init__(self) -> None:
        # Also runs in `dataclasses.replace`, so the default follows `metric` and `targets`.
        if isinstance(self.score, Scorer):
            object.__setattr__(self, "score", Scorer(self.metric, self.targets))

    @property
    def described_targets(self) -> tuple[Target, ...]:
        """`targets`, or default ones named after the data set."""
        return self.targets or create_default_targets(
            self.name, self.metric, self.graphs.y.shape[1]
        )

    @property
    def outputs(self) -> int:
        """The number of model outputs."""
        return sum(target.outputs for target in self.described_targets)

    def compute_baseline_score(self, train_y: Tensor, y: Tensor) -> float:
        """Returns the score on `y` of a constant prediction fitted to `train_y`."""
        outputs = map(Target.fit_constant_output, self.described_targets, train_y.T)
        return self.score(torch.cat(list(outputs)).expand(len(y), -1), y)

    def with_class_indices(self, metric: str = "accuracy") -> "Dataset":
        """Returns a copy whose single label column is a multi-class target of class indices."""
        classes = tuple(map(str, range(int(self.graphs.y.nan_to_num().max()) + 1)))
        return replace(self, metric=metric, targets=(Target("class", "multiclass", classes),))

    def find_overlap(self, split: str) -> Tensor:
        """Returns a mask of the graphs of `split` whose group has a training graph."""
        if self.groups is None:
            return torch.zeros(len(self.splits[split]), dtype=torch.bool)
        return torch.isin(self.groups[self.splits[split]], self.groups[self.splits["train"]])

    @property
    def classification(self) -> bool:
        """Whether all the labels are classes."""
        return METRIC_REGISTRY[self.metric].task in ("binary", "multiclass")

    @property
    def higher_is_better(self) -> bool:
        """The direction of `metric`."""
        return METRIC_REGISTRY[self.metric].higher_is_better


def cached_graphs(
    name: str, key: Iterable[Path | str], build: Callable[[], SplitGraphs]
) -> SplitGraphs:
    """Builds graphs and splits once, and loads them from the disk cache afterwards.

    Args:
        name: The name of the cache entry.
        key: The files, hashed by content, and the strings that the result depends on.
        build: Returns the graphs and the splits. Called only on a cache miss.

    Returns:
        The graphs, and the graph indices of each split.
    """

    def build_tensors() -> dict[str, Tensor]:
        graphs, splits = build()
        return vars(graphs) | splits

    tensors = load_or_build(name, key, build_tensors)
    splits = {split: tensors.pop(split) for split in SPLITS}
    return Graphs(**tensors), splits
