"""The gather, through `embedding_bag`."""

import torch
from torch import Tensor

from schur_kernels.indexing.row_map import RowLists


def gather(x: Tensor, sources: RowLists) -> Tensor:
    """One pass, in a fixed order and with float32 sums, which `index_add_` would not give."""
    if not x.numel() or not sources.rows.numel():
        return x.new_zeros(sources.num_lists, x.shape[1])
    # Detached, because embedding_bag prepares a backward pass if its input requires a gradient.
    rows = (x.detach() if x.requires_grad else x).contiguous()
    # The last bag takes the entries past the last list, which a padded map has.
    return torch.embedding_bag(rows, sources.rows, sources.ptr)[0][:-1]
