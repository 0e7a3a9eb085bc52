"""`stage`: a fused Linear, norm and ReLU, with input gathers, concatenation and a residual."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from schur_kernels.backend import Backend, resolve_backend
from schur_kernels.indexing.row_map import RowMap
from schur_kernels.ops import triton_stage
from schur_kernels.ops.checks import autocast, check_device, check_no_tangent, check_shape
from schur_kernels.ops.gather import gather
from schur_kernels.ops.weight_group import join_gradients
from schur_kernels.spans import span
from schur_kernels.stage_problem import Norm, NormKind, Part
from schur_kernels.torch_backend import stage as torch_stage


class Rows:
    """The result of `stage`: a matrix, and the backend that gathers it.

    `rows + other` adds `Rows` or a tensor, and raises a `ValueError` if shapes or devices differ.

    Args:
        data: `[rows, channels]`.
        backend: the backend of the `gather` method.
    """

    def __init__(self, data: Tensor, backend: Backend = "auto") -> None:
        self._data, self._update, self._backend = data, data, backend

    @property
    def update(self) -> "Rows":
        """The stage's result without its `residual`. With no residual, the same values."""
        return Rows(self._update, self._backend)

    def tensor(self) -> Tensor:
        """Returns the values, `[rows, channels]`."""
        return self._data

    def gather(self, row_map: RowMap) -> Tensor:
        """Returns the values summed along `row_map`: `[row_map.num_targets, channels]`."""
        return gather(self._data, row_map, backend=self._backend)

    def shared(self) -> "Rows":
        """Returns `self`, after marking the rows as read by several ops.

        Inside `group_weights`, one launch then sums the gradients from those ops.
        """
        self._data = join_gradients(self._data)
        return self

    def __add__(self, other: "Rows | Tensor") -> "Rows":
        data, addend = self._data, _get_tensor(other)
        if (addend.shape, addend.device) != (data.shape, data.device):
            raise ValueError(
                f"cannot add rows {list(addend.shape)} on {addend.device} "
                f"to rows {list(data.shape)} on {data.device}"
            )
        return Rows(data + addend, self._backend)

    __radd__ = __add__


class Gathered(NamedTuple):
    """Represents `gather(rows, row_map)` among the inputs of `stage`.

    Attributes:
        rows: `[row_map.num_sources, channels]`.
        row_map: the map to the stage's rows.
    """

    rows: Rows | Tensor
    row_map: RowMap


Input = Tensor | Rows | Gathered


def stage(
    parts: Sequence[Input],
    weight: Tensor,
    norm: nn.BatchNorm1d | nn.LayerNorm | nn.RMSNorm | Tensor,
    *,
    add: Input | None = None,
    residual: Rows | Tensor | None = None,
    live: Tensor | None = None,
    clamp: float | None = None,
    backend: Backend = "auto",
) -> Rows:
    """Computes `residual + relu(norm(cat(parts, 1) @ weight.T + add))`.

    Args:
        parts: the inputs, `[rows, channels]` each, with one dtype and any channel counts.
        weight: `[out_channels, sum of the parts' channels]`, as a Linear's.
        norm: a BatchNorm, whose running statistics are updated as in its `forward`; below two rows
            it uses them and leaves them unchanged. Or a LayerNorm or RMSNorm over the channels.
            Or a bias `[out_channels]`, for no norm.
        add: `[rows, out_channels]`, added before the norm.
        residual: `[rows, out_channels]`. The result's `update` is the value without it.
        live: bool `[rows]`. The other rows are padding: their matmul is taken as zero, and they
            do not count in the statistics. They must be finite, for the weight's gradient.
        clamp: a BatchNorm in evaluation mode clamps its normalised values to `[-clamp, clamp]`,
            before its weight and bias. Other norms ignore it.
        backend: "auto", "triton" or "torch"; see `resolve_backend`.

    Returns:
        `Rows` of shape `[rows, out_channels]`.

    Raises:
        TypeError: if a part or `norm` has an unsupported type, or the dtypes do not match.
        ValueError: if `parts` is empty, shapes or devices do not match, `norm` lacks its weight
            or its running statistics, or `clamp` is not positive.
        NotImplementedError: for forward-mode AD and for second derivatives.
    """
    if isinstance(parts, Tensor | Gathered) or not parts:
        raise ValueError("parts must be a list of at least one input")
    inputs = [_describe_part(part, True) for part in parts]
    if add is not None:
        inputs.append(_describe_part(add, False))
    data = inputs[0].data
    base = None if residual is None else _get_tensor(residual)
    _check_parts(inputs, weight, base, live)
    parameters = _describe_norm(norm, data.dtype, clamp)
    _check_parameters(data, weight, parameters)
    # A residual with a wider dtype, as under autocast, is added separately to preserve it.
    fused_base = base if base is not None and base.dtype == data.dtype else None
    uses_triton = resolve_backend(backend, data.device, data.dtype) == "triton"
    implementation = triton_stage if uses_triton else torch_stage
    with span("stage"):
        inputs, fused_base = _make_distinct(inputs, fused_base)
        update, total = implementation.stage(inputs, weight, parameters, live, fused_base)
    rows = Rows(total if base is None or fused_base is not None else base + update, backend)
    rows._update = update
    return rows


def _make_distinct(parts: list[Part], residual: Tensor | None) -> tuple[list[Part], Tensor | None]:
    """Returns views: torch.compile rejects a tensor passed twice to an `autograd.Function`."""
    if not torch.compiler.is_compiling():
        return parts, residual
    views = [Part(part.data.view_as(part.data), part.row_map, part.weighted) for part in parts]
    return views, None if residual is None else residual.view_as(residual)


def _get_tensor(rows: Rows | Tensor) -> Tensor:
    if not isinstance(rows, Rows | Tensor):
        raise TypeError(f"a part must be a Tensor, Rows or Gathered, not {type(rows).__name__}")
    return rows.tensor() if isinstance(rows, Rows) else rows


def _describe_part(source: Input, weighted: bool) -> Part:
    if isinstance(source, Gathered):
        return Part(autocast(_get_tensor(source.rows)), source.row_map, weighted)
    return Part(autocast(_get_tensor(source)), None, weighted)


def _describe_norm(norm: Any, dtype: torch.dtype, clamp: float | None) -> Norm:
    if clamp is not None and not clamp > 0:
        raise ValueError(f"clamp must be positive, not {clamp}")
    if isinstance(norm, Tensor):
        return Norm("bias", bias=norm)
    if isinstance(norm, nn.LayerNorm | nn.RMSNorm):
        if len(norm.normalized_shape) != 1 or norm.weight is None:
            raise ValueError(f"norm needs a weight and a one-dimensional shape, but it is {norm}")
        if isinstance(norm, nn.LayerNorm):
            return Norm("layer", norm.weight, norm.bias, eps=norm.eps)
        default_eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        return Norm("rms", norm.weight, eps=default_eps if norm.eps is None else norm.eps)
    if type(norm) is nn.SyncBatchNorm or not hasattr(norm, "track_running_stats"):
        raise TypeError(
            f"norm must be a BatchNorm1d, LayerNorm, RMSNorm or bias, not {type(norm).__name__}"
        )
    if (bias := norm.bias) is None or not norm.track_running_stats:
        raise ValueError("norm needs its weight, its bias and its running statistics")
    kind: NormKind = "batch" if norm.training else "frozen"
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    bound = None if norm.training else clamp
    return Norm(kind, norm.weight, bias, *running, norm.eps, norm.momentum, bound)


def _check_parts(
    parts: list[Part], weight: Tensor, residual: Tensor | None, mask: Tensor | None
) -> None:
    first = parts[0]
    for index, part in enumerate(parts):
        _check_part(f"parts[{index}]" if part.weighted else "add", part, first)
    channels = sum(part.data.shape[1] for part in parts if part.weighted)
    if weight.dim() != 2 or weight.shape[1] != channels or not weight.shape[0]:
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but parts need [out_channels, {channels}]"
        )
    shape = first.num_targets, weight.shape[0]
    if not parts[-1].weighted and parts[-1].data.shape[1] != shape[1]:
        raise ValueError(f"add has {parts[-1].data.shape[1]} channels, not {shape[1]}")
    if mask is not None and (mask.dtype != torch.bool or mask.shape != shape[:1]):
        raise ValueError(f"live must be bool [{shape[0]}], not {mask.dtype} {list(mask.shape)}")
    if residual is not None:
        check_no_tangent("residual", residual)
        check_shape("residual", residual, shape)
    for name, tensor in (("live", mask), ("residual", residual)):
        if tensor is not None:
            check_device(name, tensor.device, first.data, "parts[0]")


def _check_parameters(data: Tensor, weight: Tensor, norm: Norm) -> None:
    dtype, shape = data.dtype, weight.shape[:1]
    for name, tensor in (("weight", weight), ("norm", norm.weight), ("norm", norm.bias)):
        if tensor is None:
            continue
        if name == "norm" and tensor.shape != shape:
            raise ValueError(
                f"norm has {list(tensor.shape)} channels, but weight has {shape[0]} rows"
            )
        check_device(name, tensor.device, data, "parts[0]")
        check_no_tangent(name, tensor)
        if tensor.dtype != dtype and (tensor.dtype != torch.float32 or dtype.itemsize != 2):
            raise TypeError(f"{name} is {tensor.dtype}, but parts[0] is {dtype}")
    for tensor in (norm.running_mean, norm.running_var):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"norm's running statistics must have shape {list(shape)}")


def _check_part(name: str, part: Part, first: Part) -> None:
    data, row_map = part.data, part.row_map
    if data.dim() != 2 or not data.shape[1]:
        raise ValueError(f"{name} has shape {list(data.shape)}, not [rows, channels]")
    if not data.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {data.dtype}")
    if data.dtype != first.data.dtype:
        raise TypeError(f"{name} is {data.dtype}, but parts[0] is {first.data.dtype}")
    check_device(name, data.device, first.data, "parts[0]")
    if row_map and (row_map.num_sources, row_map.device) != (data.shape[0], data.device):
        raise ValueError(
            f"{name} has {data.shape[0]} rows on {data.device}, "
            f"but its map takes {row_map.num_sources} on {row_map.device}"
        )
    if part.num_targets != first.num_targets:
        raise ValueError(
            f"{name} has {part.num_targets} rows, but parts[0] has {first.num_targets}"
        )
    check_no_tangent(name, data)
