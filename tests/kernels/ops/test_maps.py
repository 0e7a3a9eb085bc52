"""The Schur op with other maps than the projectors."""

import pickle
from functools import partial

import pytest
import torch

from schur_kernels import Buckets, Factors, InstanceMaps, linmap_names, schur
from schur_triton import Template
from schur_triton.nn.map_bases import build_instance_maps
from schur_triton.templates.spectra import get_spectra
from tests import oracle_maps
from tests.kernels.problems import BRANCHED, build_random_map
from tests.modes import DEVICE, Mode

PATH, TRIANGLE, HEXAGON = Template.path(3), Template.cycle(3), Template.cycle(6)


def check_maps(
    mode, templates, counts, kind, orders, channels=(3, 5), has_row_maps=False, **options
):
    buckets = Buckets(get_spectra(templates), counts, DEVICE)
    maps, names = build_instance_maps(templates, kind, *orders), linmap_names(*orders)
    families = [oracle_maps.build_maps_and_biases(t, kind, *orders, names) for t in templates]
    rows = [
        sum(count * t.num_vertices**order for t, count in zip(templates, counts, strict=True))
        for order in orders
    ]
    inward, outward = (torch.eye(row_count, dtype=torch.float64) for row_count in rows)
    if has_row_maps:
        options["gather"], inward = build_random_map(9, rows[0], 2 * rows[0])
        options["scatter"], outward = build_random_map(rows[1], 7, 2 * rows[1])

    def run_op(x, weight, bias):
        bias = bias.expand(maps.num_orbits, -1)
        return schur(x, buckets, weight, bias, maps=maps, backend=mode.backend, **options)

    def run_oracle(x, *parameters):
        y = oracle_maps.apply_to_instances(inward @ x, *parameters, families, counts, maps.shared)
        return outward @ y

    biases = 1 if maps.shared else maps.num_orbits
    shapes = (inward.shape[1], channels[0]), (maps.num_weights, *channels), (biases, channels[1])
    mode.check(run_op, run_oracle, *map(torch.randn, shapes))


def test_maps_that_are_not_symmetric(mode):
    templates = TRIANGLE, BRANCHED, HEXAGON, PATH, Template.star(4)
    check_maps(mode, templates, (2, 0, 1, 11, 1), "complete", (1, 1), has_row_maps=True)


@pytest.mark.parametrize("deterministic", [True, False])
def test_complete_maps_of_a_branched_ring(backend, deterministic):
    options = {"has_row_maps": not deterministic, "deterministic": deterministic}
    check_maps(Mode(backend, "float32"), (BRANCHED,), (6,), "complete", (1, 1), **options)


def test_order_2(mode):
    check_maps(mode, (Template.path(1), PATH, TRIANGLE), (2, 0, 9), "schur", (2, 2))


@pytest.mark.parametrize(
    ("templates", "counts", "kind", "orders", "options"),
    [
        ((Template.path(2), HEXAGON), (1, 2), "schur", (2, 2), {"has_row_maps": True}),
        ((Template.path(2),), (3,), "schur", (2, 2), {"channels": (40, 72)}),
        ((TRIANGLE,), (0,), "schur", (2, 2), {}),
        ((TRIANGLE,), (1,), "schur", (3, 3), {}),
        ((PATH, TRIANGLE), (2, 1), "complete", (1, 2), {}),
        ((Template.path(2),), (3,), "complete", (2, 2), {}),
        ((Template.path(2), TRIANGLE), (2, 1), "linmaps", (2, 2), {}),
        ((TRIANGLE, HEXAGON), (0, 2), "linmaps", (2, 1), {}),
        ((TRIANGLE, HEXAGON), (2, 1), "linmaps", (1, 1), {}),
        ((TRIANGLE, HEXAGON), (2, 1), "linmaps", (0, 2), {}),
    ],
)
def test_other_orders(backend, templates, counts, kind, orders, options):
    check_maps(Mode(backend, "float32"), templates, counts, kind, orders, **options)


@pytest.mark.parametrize("kind", ["schur", "linmaps"])
@pytest.mark.usefixtures("schur_by_bucket")
def test_few_wide_instances_in_torch(kind, monkeypatch):
    monkeypatch.setattr("schur_kernels.torch_backend.schur_by_bucket._MAX_COPY_ELEMENTS", 0)
    check_maps(Mode("torch", "float64"), (TRIANGLE, HEXAGON), (1, 2), kind, (2, 2))


@pytest.mark.parametrize(
    ("kind", "orders"), [("schur", (2, 2)), ("linmaps", (1, 2)), ("complete", (1, 1))], ids=str
)
@pytest.mark.parametrize("precision", ["float64", "bfloat16"])
@pytest.mark.usefixtures("schur_by_bucket")
def test_many_narrow_instances_in_torch(kind, orders, precision, monkeypatch):
    # They take one matmul by the merged weights, and none for each instance.
    monkeypatch.delattr("schur_kernels.torch_backend.schur_by_bucket._bmm")
    check_maps(
        Mode("torch", precision),
        (PATH, Template.path(2)),
        (99, 64),
        kind,
        orders,
        has_row_maps=True,
    )


@pytest.mark.parametrize("kind", ["schur", "complete"])
@pytest.mark.parametrize("counts", [(2, 1, 3), (7, 6, 30)])
@pytest.mark.parametrize("saves_operands", [True, False])
@pytest.mark.usefixtures("schur_by_bucket")
def test_torch_backward_with_and_without_saved_operands(kind, counts, saves_operands, monkeypatch):
    # The registered op, which compiled code calls, saves none.
    monkeypatch.setattr("schur_kernels.ops.schur.is_eager", lambda _: saves_operands)
    templates = PATH, HEXAGON, BRANCHED
    check_maps(Mode("torch", "float64"), templates, counts, kind, (1, 1), has_row_maps=True)


def test_unpickling_rekeys_constants_by_their_device():
    maps, other = (
        InstanceMaps([Factors.from_matrices([torch.eye(2)], [0, 0])]),
        torch.device("meta"),
    )
    # As after `torch.load(..., map_location="cpu")` of a layer that was saved on a GPU.
    maps._on_device = {other: maps.tensors(torch.device("cpu"))}
    assert pickle.loads(pickle.dumps(maps)).tensors(other).lefts.device == other


def test_any_matrices(backend):
    matrices, x, weight = torch.randn(2, 4, 3), torch.randn(6, 2), torch.randn(2, 2, 5)
    maps = InstanceMaps([Factors.from_matrices(matrices, orbits=[0] * 4)])
    buckets = Buckets(get_spectra((TRIANGLE,)), [2], DEVICE)
    family = [(matrices.double(), torch.ones(1, 4).double())]

    def apply_layout(op):
        # The input is transposed, and the gradient of a sum has zero strides.
        return lambda x, *rest: op(x.T, *rest) + op(x.T, *rest).sum()

    Mode(backend, "float32").check(
        apply_layout(lambda x, *rest: schur(x, buckets, *rest, maps=maps, backend=backend)),
        apply_layout(partial(oracle_maps.apply_to_instances, families=family, counts=[2])),
        *(x.T.contiguous(), weight, torch.randn(1, 5)),
    )


def test_errors_name_the_argument():
    buckets = Buckets(get_spectra((TRIANGLE,)), [2])
    maps, eye = build_instance_maps((TRIANGLE,), "schur", 2, 2), torch.eye(3)
    x, weight = torch.zeros(18, 1), torch.zeros(6, 1, 1)
    two_templates = build_instance_maps((TRIANGLE, PATH), "schur", 2, 2)
    for message, call in [
        (r"buckets needs \[18,", partial(schur, x[:6], buckets, weight, maps=maps)),
        (r"weight has shape \[2, 1, 1\]", partial(schur, x, buckets, weight[:2], maps=maps)),
        ("maps has 2 templates", partial(schur, x, buckets, weight, maps=two_templates)),
        ("ranks that sum to 2", partial(Factors, eye, eye, (1, 1), (0, 0, 0))),
        ("shared needs as many maps", partial(InstanceMaps, two_templates.factors, shared=True)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
