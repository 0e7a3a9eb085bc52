"""Argument checks and casts that the ops share. They read no device memory."""

import torch
from torch import Tensor


def autocast(tensor: Tensor) -> Tensor:
    """Casts `tensor` as autocast, if enabled, casts the operand of a matmul."""
    dtype = get_autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):
        return tensor.dtype
    if tensor.dtype == torch.float64 or not tensor.is_floating_point():
        return tensor.dtype
    return torch.get_autocast_dtype(tensor.device.type)


def check_rows(x: Tensor, rows: int, name: str) -> None:
    """Checks that `x` is a floating-point matrix with the `rows` that the argument `name` needs."""
    if x.dim() != 2 or x.shape[0] != rows:
        raise ValueError(f"x has shape {list(x.shape)}, but {name} needs [{rows}, channels]")
    if not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, not {x.dtype}")
    check_no_tangent("x", x)


def check_no_tangent(name: str, tensor: Tensor) -> None:
    """A `torch.library` op would drop the tangent, and the derivative would read as zero."""
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but forward-mode AD is not supported")


def check_device(name: str, device: torch.device, x: Tensor, x_name: str = "x") -> None:
    if device != x.device:
        raise ValueError(f"{name} is on {device}, but {x_name} is on {x.device}")


def check_shape(name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, not {list(expected)}")


def check_weight(weight: Tensor, map_count: int, x: Tensor) -> None:
    """Checks that `weight` has a matrix for each map, with a row for each channel of `x`."""
    if weight.dim() != 3 or weight.shape[:2] != (map_count, x.shape[1]):
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but x and the maps need "
            f"[{map_count}, {x.shape[1]}, out_channels]"
        )
