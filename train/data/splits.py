"""Train, validation and test splits. Checkpoints checksum the indices, so they must not change."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

SPLITS = ("train", "val", "test")
HELD_OUT_FRACTION = 0.1

# The values of a table's split column, as indices into `SPLITS`.
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}


def get_permutation(count: int, seed: int = 0) -> Tensor:
    """Returns the same permutation in every numpy version, since `RandomState` is frozen."""
    return torch.from_numpy(np.random.RandomState(seed).permutation(count)).long()


def split_in_order(order: Tensor, sizes: Sequence[int]) -> dict[str, Tensor]:
    """Divides graph indices into three consecutive splits.

    Args:
        order: Graph indices, `[graphs]`.
        sizes: The sizes of the training, validation and test splits.

    Returns:
        The graph indices of "train", "val" and "test".

    Raises:
        RuntimeError: If `sizes` does not sum to `len(order)`.
        ValueError: If `sizes` does not have three entries.
    """
    return dict(zip(SPLITS, order.split(list(sizes)), strict=True))


def complete_split(
    split_ids: np.ndarray, groups: np.ndarray, strata: np.ndarray, seed: int
) -> np.ndarray:
    """Fills the validation and the test split, if empty, from the training split of a table.

    Each takes a tenth of each stratum, and no group is divided. `split_ids`, each row's index into
    `SPLITS`, is returned updated. All arrays are `[rows]`.
    """
    empty_ids = [split_id for split_id in (1, 2) if split_id not in split_ids]
    train_rows = np.flatnonzero(split_ids == 0)
    _, first, row_groups, sizes = np.unique(
        groups[train_rows], return_index=True, return_inverse=True, return_counts=True
    )
    # Sorted by first row, so that the split does not depend on the values of the group keys.
    order = first.argsort()[get_permutation(len(sizes), seed).numpy()]
    group_strata, assignment = strata[train_rows][first], np.zeros_like(sizes)
    for stratum in np.unique(group_strata):
        members = order[group_strata[order] == stratum]
        total = sizes[members].sum()
        quota = max(round(HELD_OUT_FRACTION * total), total > len(empty_ids))
        capacity = dict.fromkeys(empty_ids, quota)
        # A group that would fill most of a split, as benzene does, stays in the training split.
        for group in members[sizes[members] <= max(quota // 2, 1)]:
            if split_id := next((key for key in capacity if capacity[key] >= sizes[group]), 0):
                assignment[group] = split_id
                capacity[split_id] -= sizes[group]
    # In a small table with many duplicates, every group can exceed that size limit.
    for split_id in (split_id for split_id in empty_ids if split_id not in assignment):
        for stratum in np.unique(group_strata):
            members = order[(group_strata[order] == stratum) & (assignment[order] == 0)]
            if len(members) > 3:
                assignment[members[sizes[members].argmin()]] = split_id
    completed = split_ids.copy()
    completed[train_rows] = assignment[row_groups]
    return completed


def split_by_groups(groups: Tensor) -> dict[str, Tensor]:
    """Splits a fixed permutation 80/10/10. Each group goes to the split of its first graph."""
    order, held_out_count = get_permutation(len(groups)), len(groups) // 10
    _, first, inverse = np.unique(groups[order].numpy(), return_index=True, return_inverse=True)
    positions = first[inverse]
    order = order[torch.from_numpy(positions.argsort(kind="stable"))]
    starts = np.unique(np.sort(positions), return_index=True)[1]
    # Each boundary moves back to the start of the group that it would divide, so no split is empty.
    test = max(int(starts.searchsorted(len(order) - held_out_count, "right")) - 1, 0)
    val = max(min(int(starts.searchsorted(len(order) - 2 * held_out_count, "right")), test) - 1, 0)
    bounds = starts[[val, test]].tolist() if held_out_count else [len(order)] * 2
    return dict(zip(SPLITS, order.tensor_split(bounds), strict=True))


def split_by_classes(y: Tensor) -> dict[str, Tensor]:
    """Splits each class of `y`, `[graphs]`, 80/10/10."""
    order, split_ids = get_permutation(len(y)), torch.zeros_like(y)
    for label in y.unique():
        members = order[y[order] == label]
        count = max(len(members) // 10, 1)
        split_ids[members[:count]], split_ids[members[count : 2 * count]] = 1, 2
    return shuffle_splits(split_ids.numpy())


def shuffle_splits(split_ids: np.ndarray) -> dict[str, Tensor]:
    """Returns each split's rows shuffled: files are often sorted, and `--limit` takes a prefix."""
    order, assignment = get_permutation(len(split_ids)), torch.from_numpy(split_ids)
    return {split: order[assignment[order] == index] for index, split in enumerate(SPLITS)}
