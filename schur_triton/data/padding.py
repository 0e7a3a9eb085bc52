"""Batches padded to a capacity, built on the device with no Python loop or synchronisation."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from schur_kernels import Buckets, RowMap
from schur_kernels.indexing.ragged import compute_offsets
from schur_kernels.indexing.row_map import RowLists
from schur_triton.data.capacity import Capacity
from schur_triton.data.graphs import Graphs
from schur_triton.data.matched import MatchedGraphs, RowMasks, validate_graph_indices
from schur_triton.data.overlaps import MAPS
from schur_triton.data.packed_fields import Field, build_fields, from_words, get_graph_sizes

Indices = Tensor | Sequence[int]

# `capacity_for` shuffles until it has seen this many batches, or this many epochs.
_SAMPLED_BATCHES = 4096
_SAMPLED_EPOCHS = 512
# The kernels need each array aligned to 16 bytes.
_ALIGNMENT = 4


class _Store(NamedTuple):
    """The concatenated fields, each followed by its fill value."""

    words: Tensor
    target_offsets: Tensor  # for each word, its target field's index minus its field's index
    segments: Tensor  # [2, fields, graphs + 1]: length and start. The last graph is padding.


class _Layout(NamedTuple):
    """The constants that depend only on the capacity."""

    arrays: dict[str, slice]
    positions: Tensor
    fill_positions: Tensor  # for each position, the store index of its field's fill value
    starts: Tensor  # [fields, 1]
    rebase: Tensor  # [fields, 1]: converts a store-to-buffer shift to an index shift
    buckets: Buckets
    ptrs: dict[str, Tensor]  # of the lists whose lengths are fixed


class PackedGraphs:
    """A matched set as one array, from which about 15 tensor operations build any padded batch.

    Graph indices and sizes stay on the host. `batch` is `unpack` after `pack`; between the two, a
    batch is one tensor, to copy to another device or into the input of a CUDA graph.

    Args:
        graphs: The result of `match`. It is packed on the CPU; `to` moves it.

    Raises:
        ValueError: If `graphs` is padded.
    """

    def __init__(self, graphs: MatchedGraphs) -> None:
        graphs.check_unpadded()
        graphs = graphs.to("cpu")
        fields, self._sizes = build_fields(graphs), get_graph_sizes(graphs)
        self._store = _build_store(fields, self._sizes)
        self._slot_sizes = F.pad(self._sizes, (0, 1)).T.contiguous()
        self._bounds = self._store.segments[1][:, [0, -1]].T
        self._shapes = [(f.array, f.word_counts, f.extra, f.offset) for f in fields]
        self._empty = replace(graphs.select([]), feature_ranges=graphs.feature_ranges)
        self._layouts: dict[tuple[Capacity, torch.device], _Layout] = {}

    def __len__(self) -> int:
        return self._sizes.shape[1]

    @property
    def device(self) -> torch.device:
        """The device of the packed array."""
        return self._store.words.device

    @property
    def nbytes(self) -> int:
        """The memory used on that device, in bytes."""
        return sum(tensor.nbytes for tensor in self._store)

    def to(self, device: torch.device | str) -> Self:
        """Returns a copy whose packed array is on `device`."""
        moved = copy.copy(self)
        moved._store = _Store(*(tensor.to(device) for tensor in self._store))
        return moved

    def capacity_of(self, batches: Iterable[Indices]) -> Capacity:
        """Returns the smallest capacity that fits every batch.

        Args:
            batches: For each batch, distinct graph indices or a boolean mask `[graphs]`.

        Raises:
            IndexError: If an index is out of range.
            ValueError: If an index repeats within a batch, or `batches` is empty.
        """
        selections = (validate_graph_indices(indices, len(self), "cpu") for indices in batches)
        return Capacity.from_sizes(
            self._sizes[:, selected].sum(1).tolist() for selected in selections
        )

    def capacity_for(self, batch_size: int, among: Tensor | None = None) -> Capacity:
        """Returns a capacity that all but a few in a thousand shuffled batches fit.

        Args:
            batch_size: The number of graphs in a batch.
            among: The indices of the graphs that are shuffled. By default, all.

        Raises:
            ValueError: If `batch_size` is below 1, or there is no graph.
        """
        pool = torch.arange(len(self)) if among is None else among
        size = min(batch_size, len(pool))
        if size < 1:
            raise ValueError(f"cannot make batches of {batch_size} from {len(pool)} graphs")
        peaks, generator = [], torch.Generator().manual_seed(0)
        batch_count = len(pool) // size
        for _ in range(min(-(-_SAMPLED_BATCHES // batch_count), _SAMPLED_EPOCHS)):
            order = pool[torch.randperm(len(pool), generator=generator)[: batch_count * size]]
            peaks.append(self._sizes[:, order].unflatten(1, (batch_count, size)).sum(2).amax(1))
        return Capacity.from_sizes(peak.tolist() for peak in (*peaks, self._sizes.amax(1)))

    def fits(self, indices: Indices, capacity: Capacity) -> bool:
        """Returns whether the graphs at `indices` fit `capacity`. Raises as `capacity_of` does."""
        return capacity.covers(self.capacity_of([indices]))

    def batch(self, indices: Indices, capacity: Capacity) -> MatchedGraphs:
        """Returns `pad(graphs.select(indices), capacity)`, on this set's device.

        `indices`, `capacity` and the errors are those of `pack`.
        """
        return self.unpack(self.pack(indices, capacity), capacity)

    def pack(self, indices: Indices, capacity: Capacity) -> Tensor:
        """Gathers a padded batch into one tensor.

        Args:
            indices: Distinct graph indices, or a boolean mask `[graphs]`.
            capacity: The sizes to pad to.

        Returns:
            `[words]` in int32, on this set's device. Its length depends only on `capacity`.

        Raises:
            IndexError: If an index is out of range.
            ValueError: If an index repeats, or the batch exceeds `capacity`.
        """
        selected = validate_graph_indices(indices, len(self), "cpu")
        if not capacity.covers(required := self.capacity_of([selected])):
            raise ValueError(f"batch needs {required}, but capacity is {capacity}")
        slots = F.pad(selected, (0, capacity.graphs - len(selected)), value=len(self))
        return self.pack_slots(copy_to_device(slots, self.device), capacity)

    def get_batch_sizes(self, batches: Sequence[Tensor]) -> Tensor:
        """Returns `[batches, 3 + templates]`: the graph, vertex, edge and instance counts.

        Args:
            batches: The graph indices of each batch.

        Raises:
            IndexError: If an index is out of range.
        """
        return F.embedding(self._stack_indices(batches), self._slot_sizes).sum(1)

    def build_slot_table(
        self, batches: Sequence[Tensor], capacity: Capacity
    ) -> tuple[Tensor, dict[int, Capacity]]:
        """Validates many batches at once, for `pack_slots`.

        Args:
            batches: The graph indices of each batch.
            capacity: The sizes to pad to.

        Returns:
            `[batches, capacity.graphs]` of slots, on the host; and, by batch index, the capacity
            required by each batch that exceeds `capacity`.

        Raises:
            IndexError: If an index is out of range.
            ValueError: If a batch has `capacity.graphs` graphs or more.
        """
        table = self._stack_indices(batches)
        padding_count = capacity.graphs - table.shape[1]
        if padding_count < 1:
            raise ValueError(f"a batch has {table.shape[1]} graphs, but capacity is {capacity}")
        sizes = F.embedding(table, self._slot_sizes).sum(1)
        reserved = torch.tensor(Capacity.from_sizes([[0] * sizes.shape[1]]).sizes)
        exceeding = (sizes + reserved > torch.tensor(capacity.sizes)).any(1).nonzero()[:, 0]
        oversized = {i: Capacity.from_sizes([sizes[i].tolist()]) for i in exceeding.tolist()}
        return F.pad(table, (0, padding_count), value=len(self)), oversized

    def pack_slots(self, slots: Tensor, capacity: Capacity) -> Tensor:
        """Returns what `pack` does, with no validation, so that a CUDA graph can capture it.

        Args:
            slots: `[capacity.graphs]`, a row of `build_slot_table` on this set's device.
            capacity: The sizes to pad to. The batch must fit.
        """
        layout, store = self.prepare(capacity, self.device), self._store
        lengths, sources = store.segments.index_select(2, slots)
        # The last graph is padding, and takes the remainder of each field.
        starts = lengths.cumsum(1).sub_(lengths).add_(layout.starts)
        shifts = starts - sources
        segment = torch.searchsorted(starts.view(-1)[1:], layout.positions, right=True)
        source = (layout.positions - shifts.take(segment)).clamp_(max=layout.fill_positions)
        target = segment.add_(store.target_offsets.take(source), alpha=capacity.graphs)
        return store.words.take(source).add_(shifts.add_(layout.rebase).take(target))

    def unpack(self, buffer: Tensor, capacity: Capacity) -> MatchedGraphs:
        """Returns the padded batch that `buffer` holds, on the device of `buffer`.

        Args:
            buffer: `[words]`, the result of `pack`. The batch shares its memory.
            capacity: The capacity that was passed to `pack`.
        """
        layout, empty = self.prepare(capacity, buffer.device), self._empty.graphs
        words, wide, flags = (
            {name: view[span] for name, span in layout.arrays.items()}
            for view in (buffer, buffer.long(), buffer.bool())
        )
        maps: dict[str, Any] = {
            name: RowMap(
                RowLists(layout.ptrs[name], words[f"{name}.sources"]),
                RowLists(words[f"{name}.ptr"], words[f"{name}.targets"]),
            )
            for name in MAPS
        }
        vertex_ptr = layout.ptrs["vertex_to_graph"]
        return replace(
            self._empty,
            graphs=Graphs(
                from_words(words["x"], capacity.vertices, empty.x),
                wide["vertex_to_edge.sources"].view(-1, 2),
                from_words(words["edge_attr"], capacity.edges, empty.edge_attr),
                from_words(words["y"], capacity.graphs, empty.y),
                wide["vertex_ptr"],
                wide["edge_ptr"],
            ),
            buckets=layout.buckets,
            instance_counts=wide["instance_counts"].view(-1, capacity.graphs),
            **maps,
            vertex_to_graph=RowMap(
                RowLists(words["vertex_ptr"], vertex_ptr[:-1]),
                RowLists(vertex_ptr, words["graph_of"]),
            ),
            live=RowMasks(*(flags[f"live.{name}"] for name in RowMasks._fields)),
        )

    def prepare(self, capacity: Capacity, device: torch.device) -> _Layout:
        """Builds and caches the constants of `capacity` on `device`. Only this synchronises."""
        if (capacity, device) not in self._layouts:
            with torch.inference_mode(False):
                self._layouts[capacity, device] = self._build_layout(capacity, device)
        return self._layouts[capacity, device]

    def _stack_indices(self, batches: Sequence[Tensor]) -> Tensor:
        """Returns `[batches, longest]`, padded with the index of the padding graph."""
        if not batches:
            return torch.empty(0, 0, dtype=torch.long)
        indices = torch.cat(list(batches))
        if ((indices < 0) | (indices >= len(self))).any():
            raise IndexError(f"batches must hold graph indices below {len(self)}")
        return pad_sequence(list(batches), batch_first=True, padding_value=len(self)).long()

    def _build_layout(self, capacity: Capacity, device: torch.device) -> _Layout:
        arrays: dict[str, slice] = {}
        starts, origins, end = [], [], 0
        for array, word_counts, extra, offset in self._shapes:
            if array not in arrays:
                end = origin = -(-end // _ALIGNMENT) * _ALIGNMENT
            starts.append(end)
            origins.append(origin + offset)
            end += int(word_counts @ torch.tensor(capacity.sizes)) + extra
            arrays[array] = slice(origin, end)
        in_store, fill_positions = self._bounds
        buckets = Buckets(self._empty.buckets.spectra, capacity.instances, device)
        degrees = [
            torch.tensor(t.edges).long().flatten().bincount(minlength=t.num_vertices).repeat(count)
            for t, count in zip(self._empty.templates, capacity.instances, strict=True)
        ]
        ptrs = {
            "vertex_to_edge": 2 * torch.arange(capacity.edges + 1),
            "vertex_to_instance": torch.arange(buckets.num_rows + 1),
            "edge_to_instance": compute_offsets(torch.cat(degrees)),
            "vertex_to_graph": torch.arange(capacity.vertices + 1),
        }
        return _Layout(
            arrays,
            torch.arange(end, device=device),
            fill_positions.repeat_interleave(torch.tensor([*starts, end]).diff()).to(device),
            torch.tensor(starts, device=device)[:, None],
            (in_store - torch.tensor(origins)).to(device)[:, None],
            buckets,
            {name: ptr.int().to(device) for name, ptr in ptrs.items()},
        )


def pad(batch: MatchedGraphs, capacity: Capacity) -> MatchedGraphs:
    """Returns the batch padded so that every tensor's shape depends only on `capacity`.

    Real rows exchange no message with padding, and `live` marks them. The real graphs come first;
    the others have NaN labels. For many batches of one set, `PackedGraphs` is faster.

    Args:
        batch: An unpadded batch.
        capacity: The sizes to pad to.

    Raises:
        ValueError: If `batch` is already padded, or exceeds `capacity`.
    """
    packed = PackedGraphs(batch).to(batch.buckets.device)
    return packed.batch(torch.arange(len(batch)), capacity)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies `tensor` to `device` asynchronously, through pinned memory on a GPU."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _build_store(fields: list[Field], sizes: Tensor) -> _Store:
    words, target_offsets = [], []
    for index, field in enumerate(fields):
        fill_value, fill_target = field.fill_value, 0
        if fill_value is None:
            fill_target = int(field.target)
            fill_value = fields[fill_target].offset + len(fields[fill_target].words)
        words += [field.words, field.words.new_tensor([fill_value])]
        targets = field.target.expand_as(field.words), torch.tensor([fill_target])
        target_offsets += [(target - index).short() for target in targets]
    lengths = torch.stack([field.word_counts for field in fields]) @ sizes
    with_filler = F.pad(lengths, (0, 1), value=1)
    starts = compute_offsets(with_filler.flatten())[:-1].view_as(with_filler)
    segments = torch.stack([F.pad(lengths, (0, 1)), starts])
    return _Store(torch.cat(words), torch.cat(target_offsets), segments)
