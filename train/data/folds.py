"""Cross-validation, by the protocol of the GIN paper (Xu et al., 2019) and by an unbiased one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from train.data.dataset import Dataset
from train.data.splits import get_permutation
from train.errors import UserError


@dataclass(frozen=True)
class PaperScore:
    """The held-out folds' mean and standard deviation, at the epoch where that mean is best."""

    mean: float
    std: float
    epoch: int


def create_fold_datasets(dataset: Dataset, count: int) -> tuple[list[Dataset], list[Dataset]]:
    """Returns the paper's splits for each fold, and the unbiased ones.

    Both test on the fold. The paper's validate on it too; the others validate on the next fold,
    and do not train on that.
    """
    folds = _assign_folds(dataset, count)
    # Validate every fold before any is trained.
    for fold_number, y in enumerate((dataset.graphs.y[fold] for fold in folds), 1):
        try:
            dataset.compute_baseline_score(y, y)
        except UserError as error:
            raise UserError(
                f"Fold {fold_number} cannot be scored. {error} Lower --folds."
            ) from error

    def select_folds(val: int, test: int) -> Dataset:
        train = torch.cat([fold for k, fold in enumerate(folds) if k not in (val, test)])
        return replace(dataset, splits={"train": train, "val": folds[val], "test": folds[test]})

    return [select_folds(k, k) for k in range(count)], [
        select_folds((k + 1) % count, k) for k in range(count)
    ]


def compute_paper_score(curves: Sequence[Sequence[float]], higher_is_better: bool) -> PaperScore:
    """Summarizes `curves`, the score of each fold at each epoch, `[folds, epochs]`."""
    means, deviations = np.mean(curves, 0), np.std(curves, 0)
    best = int(means.argmax() if higher_is_better else means.argmin())
    return PaperScore(float(means[best]), float(deviations[best]), best + 1)


def _assign_folds(dataset: Dataset, count: int) -> list[Tensor]:
    """Assigns shuffled graphs round-robin, stratified if there is one classification target."""
    graphs = torch.cat(list(dataset.splits.values())).unique()
    order, y = graphs[get_permutation(len(graphs))], dataset.graphs.y
    groups = order if dataset.groups is None else dataset.groups[order]
    if (group_count := len(groups.unique())) < count:
        unit = "graphs" if group_count == len(graphs) else "groups of repeats or scaffolds"
        raise UserError(f"--folds {count} is more than the {group_count} {unit} of {dataset.name}.")
    strata = y[order, 0] if dataset.classification and y.shape[1] == 1 else torch.zeros(len(order))
    if group_count == len(graphs):
        folds = strata.argsort(stable=True).argsort() % count
    else:
        folds = _assign_groups(groups.numpy(), strata.nan_to_num(-1).numpy(), count)
    return [order[folds == fold] for fold in range(count)]


def _assign_groups(groups: np.ndarray, strata: np.ndarray, count: int) -> Tensor:
    """Returns each graph's fold. Groups go, largest first, to the fold emptiest of their class."""
    _, first, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    classes, class_indices, totals = np.unique(strata, return_inverse=True, return_counts=True)
    sizes = np.zeros((len(first), len(classes)))
    np.add.at(sizes, (group_indices, class_indices), 1)
    filled, folds = np.zeros((count, len(classes))), np.zeros(len(first), np.int64)
    for group in np.lexsort((first, -sizes.sum(1))):
        folds[group] = np.lexsort((filled.sum(1), filled @ (sizes[group] / totals**2)))[0]
        filled[folds[group]] += sizes[group]
    return torch.from_numpy(folds[group_indices])
