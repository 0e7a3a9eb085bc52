import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from schur_triton import Capacity, PackedGraphs, pad
from tests.modes import DEVICE, needs_triton
from tests.schur_triton.molecules import MIXED, build_batch, new_model, trained_model
from train.tasks.losses import compute_loss

LARGE_CAPACITY = Capacity(12, 70, 80, (3, 8, 2, 9, 1, 0))


def build_labelled_batch(smiles):
    batch = build_batch(smiles)
    y = torch.randn(len(batch), 1, device=DEVICE)
    return replace(batch, graphs=replace(batch.graphs, y=y))


def run_step(model, batch):
    model = copy.deepcopy(model)
    loss = compute_loss("rmse", model(batch), batch.graphs.y)
    grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return loss, grads, dict(model.named_buffers())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layer", ["schur", "linmaps"])
@pytest.mark.parametrize("smiles", [MIXED, ["CCO", "CN"], ["CC", "O"], ["C"]], ids=str)
def test_padding_preserves_loss_gradients_and_statistics(smiles, layer, training):
    model, batch = trained_model(layer=layer).double().train(training), build_labelled_batch(smiles)
    for capacity in (LARGE_CAPACITY, Capacity.of([batch])):
        torch.testing.assert_close(run_step(model, pad(batch, capacity)), run_step(model, batch))


@needs_triton
def test_padding_preserves_the_triton_training_step():
    model, batch = new_model("triton", depth=1), build_labelled_batch(MIXED)
    actual, expected = run_step(model, pad(batch, LARGE_CAPACITY)), run_step(model, batch)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_padded_batches_have_identical_shapes():
    dataset = build_batch(MIXED * 3)
    batches = [dataset.select(torch.randperm(21)[: 1 + i % 9]) for i in range(50)]
    capacity = Capacity.of(batches)

    def shapes(batch):
        maps = [part for part in vars(batch).values() if hasattr(part, "tensors")]
        tensors = [
            *vars(batch.graphs).values(),
            *(t for row_map in maps for t in row_map.tensors()),
        ]
        return batch.buckets.counts, *(tensor.shape for tensor in tensors)

    assert len(set(map(shapes, batches))) > 30
    assert len({shapes(pad(batch, capacity).to("cpu")) for batch in batches}) == 1


def test_oversized_batch_and_padded_select_are_rejected():
    with pytest.raises(ValueError, match=r"batch needs Capacity\(graphs=15"):
        pad(build_batch(MIXED * 2), LARGE_CAPACITY)
    with pytest.raises(ValueError, match="batch is padded"):
        pad(build_batch(MIXED), LARGE_CAPACITY).select([0])


def list_unpadded_pairs(row_map, source_mask, target_mask):
    """Each direction's pairs that touch a real row, indexed among the real rows."""
    actual = []
    for (ptr, rows), key_mask, member_mask in (
        (row_map.sources, target_mask, source_mask),
        (row_map.targets, source_mask, target_mask),
    ):
        assert ((rows >= 0) & (rows < len(member_mask))).all()
        key, member = torch.repeat_interleave(ptr.diff()), rows[: ptr[-1]]
        assert torch.equal(key_mask[key], member_mask[member])
        ranks = key_mask.cumsum(0)[key], member_mask.cumsum(0)[member]
        actual.append(torch.stack(ranks)[:, key_mask[key]].tolist())
    return actual


@given(st.lists(st.integers(0, 6), unique=True), st.integers(0, 2))
def test_packed_batch_matches_select(indices, margin):
    dataset = build_labelled_batch(MIXED)
    exact, packed = dataset.select(indices), PackedGraphs(dataset).to(DEVICE)
    minimum = packed.capacity_of([indices])
    assert minimum == Capacity.of([exact])
    graphs, vertices, edges, *instances = (size + margin for size in minimum.sizes)
    batch = packed.batch(indices, Capacity(graphs, vertices, edges, instances))
    masks_by_level = batch.live._asdict()
    for name, level in (("x", "vertex"), ("edge_attr", "edge"), ("edges", "edge"), ("y", "graph")):
        assert torch.equal(
            getattr(batch.graphs, name)[masks_by_level[level]], getattr(exact.graphs, name)
        )
    assert batch.graphs.y[~masks_by_level["graph"]].isnan().all()
    assert torch.equal(batch.instance_counts[:, masks_by_level["graph"]], exact.instance_counts)
    assert torch.equal(batch.graphs.edge_ptr[: len(indices) + 1], exact.graphs.edge_ptr)
    for name in ("vertex_to_edge", "vertex_to_instance", "edge_to_instance", "vertex_to_graph"):
        masks = [masks_by_level[level] for level in name.split("_to_")]
        expected = list_unpadded_pairs(getattr(exact, name), *(mask[mask] for mask in masks))
        assert list_unpadded_pairs(getattr(batch, name), *masks) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.uint8])
def test_padding_preserves_features_of_any_dtype(dtype):
    dataset = build_batch(MIXED)
    x = (torch.rand(dataset.graphs.num_vertices, 3, device=DEVICE) * 200).to(dtype)
    y = torch.randn(len(dataset), 2, device=DEVICE).double()
    batch = pad(replace(dataset, graphs=replace(dataset.graphs, x=x, y=y)), LARGE_CAPACITY)
    torch.testing.assert_close(batch.graphs.x[batch.live.vertex], x, rtol=0, atol=0)
    assert torch.equal(batch.graphs.y[:7], y)
    assert batch.graphs.y[7:].isnan().all()


def test_capacity_for_a_subset_fits_its_batches():
    packed = PackedGraphs(build_batch(["C"] * 200 + ["CCCCCC"] * 8))
    chains = torch.arange(200, 208)
    assert packed.fits(chains, packed.capacity_for(8, among=chains))
    assert not packed.fits(chains, packed.capacity_for(8))


def test_slot_table_matches_pack_and_reports_oversized_batches():
    packed = PackedGraphs(build_labelled_batch(MIXED * 2)).to(DEVICE)
    batches = [torch.randperm(14)[: 1 + index % 5] for index in range(40)]
    capacity = packed.capacity_of(batches[:5])
    slots, oversized = packed.build_slot_table(batches, capacity)
    assert 0 < len(oversized) < 35
    for index, indices in enumerate(batches):
        if packed.fits(indices, capacity):
            assert index not in oversized
            actual = packed.pack_slots(slots[index].to(DEVICE), capacity)
            assert torch.equal(actual, packed.pack(indices, capacity))
        else:
            assert oversized[index] == packed.capacity_of([indices])
    with pytest.raises(ValueError, match="a batch has 6 graphs"):
        packed.build_slot_table([torch.arange(6)], capacity)
    with pytest.raises(IndexError, match="below 14"):
        packed.build_slot_table([torch.tensor([14])], capacity)


def test_capacity_for_is_tight_and_fits_most_shuffled_batches():
    packed = PackedGraphs(build_batch(MIXED * 100))
    capacity = packed.capacity_for(64)
    fitting = [packed.fits(torch.randperm(700)[:64], capacity) for _ in range(300)]
    assert sum(fitting) >= 295
    assert capacity.vertices < 1.5 * 64 * build_batch(MIXED).graphs.num_vertices / 7
