"""The order-1 linmaps and their adjoint, one bucket at a time."""

import torch
from torch import Tensor


def linmaps(x: Tensor, out: Tensor, sizes: list[int], counts: list[int], adjoint: bool) -> None:
    channels, first = min(x.shape[1], out.shape[1]), 0
    if not adjoint:
        out[:, channels:] = x
    for size, count in zip(sizes, counts, strict=True):
        if not count:
            continue
        rows = x[first : first + count * size].view(count, size, x.shape[1])
        result = out[first : first + count * size].view(count, size, out.shape[1])
        if adjoint:
            summed, identity = rows.split_with_sizes([channels, channels], 2)
            torch.add(summed.sum(1, keepdim=True), identity, out=result)
        else:
            result[..., :channels] = rows.sum(1, keepdim=True)
        first += count * size
