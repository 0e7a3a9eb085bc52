"""Every kernel stays in bounds, has no data race, and is independent of program order."""

from functools import partial

import pytest
import torch

from schur_kernels import Buckets, Gathered, RowMap, gather, group_weights, linmaps, schur, stage
from schur_triton.nn.map_bases import build_instance_maps
from schur_triton.templates.spectra import get_spectra
from schur_triton.templates.template import Template
from tests.kernels.problems import Problem, build_random_map
from tests.kernels.stages import build_batch_norm, build_norm, replace_weights
from tests.kernels.triton_backend.programs import check_memory_accesses
from tests.modes import DEVICE, needs_triton
from train.optim.muon import Muon

pytestmark = needs_triton

TRIANGLE, PATH = Template.cycle(3), Template.path(2)


# Each case has several programs along each axis, and last tiles that are not full.
def build_gather_case():
    # Long lists forward, short ones backward.
    row_map, _ = build_random_map(35, 3, 70)
    return lambda x: gather(x, row_map, backend="triton"), [(35, 65)]


def build_linmaps_case():
    buckets = Buckets(get_spectra((TRIANGLE, PATH)), (15, 2), DEVICE)
    return lambda x: linmaps(x, buckets, backend="triton"), [(49, 65)]


def build_schur_case(counts, channels, deterministic=True, **sizes):
    problem = Problem((Template.path(1), PATH), counts, channels, **sizes)

    def op(*inputs):
        return problem.run(*inputs, deterministic=deterministic, backend="triton")

    return op, [tensor.shape for tensor in problem.inputs]


def build_multi_pass_case():
    templates = Template.path(1), PATH
    buckets, maps = (
        Buckets(get_spectra(templates), (1, 2), DEVICE),
        build_instance_maps(templates, "schur", 2, 2),
    )
    shapes = (9, 3), (maps.num_weights, 3, 5), (maps.num_orbits, 5)
    return lambda x, *rest: schur(x, buckets, *rest, maps=maps, backend="triton"), shapes


def build_stage_case(kind, width=33):
    row_map, _ = build_random_map(130, 5, 9)
    norm = build_batch_norm(width, momentum=None) if kind == "batch" else build_norm(kind, width)
    mask = torch.arange(130, device=DEVICE) % 7 > 0

    def op(x, narrow, square, wide, *norm_weights):
        module = replace_weights(norm, *norm_weights)
        run = partial(stage, norm=module, backend="triton")
        with group_weights(lambda: [narrow, square, *module.parameters()], x, "triton"):
            hidden = run([x], narrow, live=mask)
            state = run([run([hidden], square)], square, residual=hidden)
            last = run([Gathered(state, row_map), Gathered(state.update, row_map)], wide)
        return torch.cat(
            [last.tensor().flatten(), *(buffer.flatten() for buffer in module.buffers())]
        )

    return op, [(130, 3), (width, 3), (width, width), (width, 2 * width), width, width]


def build_row_norm_case():
    norm = build_norm("layer", 130)

    def op(x, weight, *norm_weights):
        return stage([x], weight, replace_weights(norm, *norm_weights), backend="triton").tensor()

    return op, [(9, 3), (130, 3), 130, 130]


CASES = {
    "gather": build_gather_case,
    "linmaps": build_linmaps_case,
    "schur": lambda: build_schur_case((65, 1), (3, 65)),
    "schur in splits": lambda: build_schur_case((520, 0), (17, 2)),
    "owned scatter": lambda: build_schur_case((2, 33), (3, 5), sources=9, targets=65),
    "atomic scatter": lambda: build_schur_case((2, 33), (3, 5), False, sources=9, targets=7),
    "multi-pass schur": build_multi_pass_case,
    "batch statistics": lambda: build_stage_case("batch"),
    "frozen statistics": lambda: build_stage_case("frozen", 3),
    "row norm": build_row_norm_case,
}


@pytest.mark.parametrize("name", CASES)
def test_programs_are_in_bounds_race_free_and_order_independent(name):
    op, shapes = CASES[name]()
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]

    def run():
        y = op(*inputs)
        return y, *torch.autograd.grad(y, inputs, y.detach())

    with check_memory_accesses(lambda programs: programs[::-1]):
        reversed_results = run()
    tolerance = 1e-4 if name == "atomic scatter" else 0
    torch.testing.assert_close(reversed_results, run(), rtol=tolerance, atol=tolerance)


def test_packing_and_muon_are_in_bounds_and_race_free():
    from schur_kernels.triton_backend.weights import pack_weights

    weights = [torch.randn(shape, device=DEVICE) for shape in ((65, 3), (2, 3, 65))]
    with check_memory_accesses(lambda programs: programs[::-1]):
        packed = pack_weights(weights, torch.float16)
        for weight, copies in zip(weights, packed, strict=True):
            assert torch.equal(copies.transposed, weight.mT.half())
        weights[1].grad = torch.ones_like(weights[1])
        Muon(weights[1:], torch.tensor(0.1, device=DEVICE), 0.0, fused=True).step()
    assert (weights[1] < packed[1].values).all()


# Pages that are never touched take no memory on a CPU, where only the last program runs.
CHANNELS = 2**17
ROW_COUNT = 2**31 // CHANNELS + 2


def run_large_gather(x, rows, length=1):
    targets = torch.arange(rows).repeat(length)
    row_map = RowMap.from_pairs(0 * targets, targets, 1, rows).to(DEVICE)
    return gather(x, row_map, backend="triton")


def run_large_linmaps(x, rows):
    buckets = Buckets(get_spectra((PATH,)), [rows // 2], DEVICE)
    all_rows = x.new_empty(rows, x.shape[1])
    all_rows[-2:] = x
    return linmaps(all_rows, buckets, backend="triton")


def run_large_schur(x, rows, scatters=False):
    buckets = Buckets(get_spectra((PATH,)), [rows // 2], DEVICE)
    identity = RowMap.from_ptr(torch.arange(rows + 1, device=DEVICE), rows) if scatters else None
    return schur(
        x.new_ones(rows, 1), buckets, x.expand(2, 1, -1), scatter=identity, backend="triton"
    )


def run_large_stage(x, rows):
    return stage([x.new_ones(rows, 1)], x.T, x[0].abs() + 9, backend="triton").tensor()


LARGE_CASES = {
    "gather": run_large_gather,
    "long lists": lambda x, rows: run_large_gather(x, rows, length=16),
    "linmaps": run_large_linmaps,
    "schur": run_large_schur,
    "owned scatter": lambda x, rows: run_large_schur(x, rows, scatters=True),
    "stage": run_large_stage,
}


@pytest.mark.parametrize("name", LARGE_CASES)
def test_stores_beyond_two_to_the_31_elements(name, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "new_empty")  # Filling with NaN would touch every page.
    x = torch.randn(1, CHANNELS, dtype=torch.float16, device=DEVICE)
    with check_memory_accesses(lambda programs: programs[-1:]):
        output = LARGE_CASES[name](x, ROW_COUNT)
    assert output[:-1].numel() > 2**31
    assert torch.equal(output[-1, -8:], LARGE_CASES[name](x[:, -8:].clone(), 2)[-1, -8:])


def test_row_stride_of_two_to_the_31_elements():
    x = torch.empty(2**31 + 8, dtype=torch.float16, device=DEVICE).as_strided((2, 8), (2**31, 1))
    x.copy_(torch.randn(2, 8))
    identity = RowMap.from_ptr(torch.arange(3, device=DEVICE), 2)
    with check_memory_accesses(list):
        assert torch.equal(gather(x, identity, backend="triton"), x)
