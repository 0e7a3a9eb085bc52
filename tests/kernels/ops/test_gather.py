from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from schur_kernels import Domains, RowMap, gather, overlap_map, readout
from schur_kernels.indexing import overlap
from tests import oracle
from tests.kernels.problems import build_random_map
from tests.modes import DEVICE

ORDERS = [(0, 0), (0, 1), (1, 0), (1, 1)]
BONDS = [[0, 1], [1, 2], [2, 3], [3, 0], [3, 4], [4, 5], [5, 0], [5, 6]]
RINGS = [[0, 1, 2, 3], [3, 0, 5, 4], [1, 0, 5, 4, 3, 2], [7, 8, 9]]


def build_domains(lists):
    ptr = torch.tensor([0, *map(len, lists)]).cumsum(0)
    return Domains(torch.tensor([v for domain in lists for v in domain], dtype=torch.long), ptr)


def gather_overlaps(x, sources, targets, source_order, target_order, min_overlap, backend="auto"):
    orders = source_order, target_order
    row_map = overlap_map(build_domains(sources), build_domains(targets), *orders, min_overlap)
    y = gather(x, row_map.to(x.device), backend=backend)
    return y.view(-1, 2 * x.shape[1]) if orders == (1, 1) else y


@pytest.mark.parametrize("orders", ORDERS, ids=str)
@pytest.mark.parametrize(("sources", "min_overlap"), [(BONDS, 1), (BONDS, 2), (RINGS, 3)])
def test_overlap_gathers_equal_the_oracle(mode, orders, sources, min_overlap):
    arguments = sources, RINGS, *orders, min_overlap
    mode.check(
        lambda x: gather_overlaps(x, *arguments, mode.backend),
        lambda x: oracle.gather(x, *arguments),
        torch.randn(build_domains(sources).num_rows(orders[0]), 5),
    )


vertex_sets = st.lists(st.lists(st.integers(0, 7), min_size=1, unique=True), max_size=6)


@pytest.mark.parametrize("orders", ORDERS, ids=str)
@given(sources=vertex_sets, targets=vertex_sets, min_overlap=st.integers(1, 3))
def test_overlap_maps_built_in_chunks_match_the_oracle(orders, sources, targets, min_overlap):
    x = torch.eye(build_domains(sources).num_rows(orders[0]), 50, dtype=torch.float64)
    arguments = x, sources, targets, *orders, min_overlap
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_PAIRS_PER_CHUNK", 5)
        assert torch.equal(gather_overlaps(*arguments), oracle.gather(*arguments))


@pytest.mark.parametrize("channels", [1, 24, 100, 300])
@pytest.mark.parametrize("targets", [3, 33])
def test_channel_counts_with_long_and_short_lists(mode, channels, targets):
    row_map, dense = build_random_map(40, targets, 120)
    op = partial(gather, row_map=row_map, backend=mode.backend)
    mode.check(op, dense.matmul, torch.randn(40, channels))


@pytest.mark.parametrize("sizes", [[], [0, 0], [1], [2, 0, 3, 0], [70, 0, 32, 33, 1]], ids=str)
def test_readout_equals_the_oracle(mode, sizes):
    ptr = torch.tensor([0, *sizes], device=DEVICE).cumsum(0)
    op = partial(readout, ptr=ptr, backend=mode.backend)
    mode.check(op, partial(oracle.readout, sizes=sizes), torch.randn(sum(sizes), 24))


def test_sums_in_float32(mode):
    # A 16-bit running sum stops at 256 or 2048.
    x = torch.ones(4096, 2, dtype=mode.dtype, device=DEVICE)
    ptr = torch.tensor([0, 4096], device=DEVICE)
    assert readout(x, ptr, backend=mode.backend).tolist() == [[4096, 4096]]


def test_select_matches_a_rebuilt_map():
    source, target = torch.tensor([[0, 1, 1, 2, 3, 4, 4], [0, 0, 1, 2, 3, 3, 4]])
    selected = RowMap.from_pairs(source, target, 5, 5).select(*torch.tensor([[3, 4, 0, 1]] * 2))
    rebuilt = RowMap.from_pairs(*torch.tensor([[0, 1, 1, 2, 3, 3], [0, 0, 1, 2, 2, 3]]), 4, 4)
    assert [t.tolist() for t in selected.tensors()] == [t.tolist() for t in rebuilt.tensors()]


def test_invalid_maps_raise_on_the_host():
    rows = torch.tensor([0, 3])
    with pytest.raises(ValueError, match="source holds the row 3, but there are 3 rows"):
        RowMap.from_pairs(rows, rows, 3, 4)
    with pytest.raises(ValueError, match="target holds the row -3"):
        RowMap.from_pairs(rows, -rows, 4, 4)
    with pytest.raises(ValueError, match="ptr must rise from 0 to the number of rows, 2"):
        readout(torch.ones(2, 1), rows)
    with pytest.raises(ValueError, match=r"row_map needs \[4, channels\]"):
        gather(torch.ones(2, 1), RowMap.from_pairs(rows, rows, 4, 4))
    with pytest.raises(ValueError, match="row_map is on cpu, but x is on meta"):
        gather(torch.ones(4, 1, device="meta"), RowMap.from_pairs(rows, rows, 4, 4))
