import copy
import pickle
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from schur_triton import SchurConv, Template
from tests import oracle
from tests.modes import BACKENDS, DEVICE, Mode
from tests.schur_triton.molecules import MIXED, RINGS, build_batch


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("source", "target"), [("vertex", None), ("edge", None), ("vertex", "edge")]
)
def test_equals_the_oracle(backend, source, target):
    batch = build_batch(MIXED)
    conv = SchurConv(3, 5, RINGS, source, target, backend=backend)
    instances = [row for ring in RINGS for row in batch.instances(ring).tolist()]
    domains = {
        "vertex": ([[v] for v in range(batch.graphs.num_vertices)], 1),
        "edge": (batch.graphs.edges.tolist(), 2),
    }
    (sources, overlap_in), (targets, overlap_out) = domains[source], domains[target or source]

    def expected(x, weight, bias):
        rows = oracle.gather(x, sources, instances, 0, 1, overlap_in)
        rows = oracle.schur(rows, RINGS, batch.buckets.counts, weight, bias)
        return oracle.gather(rows, instances, targets, 1, 0, overlap_out)

    def layer(x, weight, bias):
        return torch.func.functional_call(conv, {"weight": weight, "bias": bias}, (x, batch))

    inputs = torch.randn(len(sources), 3), conv.weight, torch.randn_like(conv.bias)
    Mode(backend, "float32").check(layer, expected, *inputs)


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="source must be one of"):
        SchurConv(1, 1, RINGS, source="atom")
    # As many eigenspaces and orbits, so only the templates tell them apart.
    conv = SchurConv(1, 1, [Template.cycle(4)]).to(DEVICE)
    with pytest.raises(ValueError, match=r"matched with \(Template.cycle\(5\),\)"):
        conv(torch.ones(5, 1, device=DEVICE), build_batch(["C1CCCC1"], [Template.cycle(5)]))
    batch = build_batch(["C1CCC1"], [Template.cycle(4)])
    with pytest.raises(ValueError, match=r"x has shape \[4, 2\], not \[rows, 1\]"):
        conv(torch.ones(4, 2, device=DEVICE), batch)
    with pytest.raises(ValueError, match="x has 3 rows, but batch has 4 vertex rows"):
        conv(torch.ones(3, 1, device=DEVICE), batch)
    with pytest.raises(ValueError, match=r"batch is on .*, but x is on meta"):
        conv(torch.ones(4, 1, device="meta"), batch)
    with pytest.raises(TypeError, match=r"weight is torch.float32, but x is torch.float64"):
        conv(torch.ones(4, 1, device=DEVICE).double(), batch)
    with pytest.raises(ValueError, match="in_channels must be at least 1, not -1"):
        SchurConv(-1, 1, RINGS)
    with pytest.raises(TypeError, match="batch must come from match"):
        conv(torch.ones(4, 1, device=DEVICE), batch.graphs.edges.T)
    with pytest.raises(TypeError, match="templates must hold Template objects"):
        SchurConv(1, 1, [Template.cycle(4).to_networkx()])


LABELLED = Template.cycle(6), Template.from_smiles("n1ccccc1", {"C": 6, "N": 7})


def build_layer_and_input():
    conv, batch = SchurConv(3, 4, LABELLED).to(DEVICE), build_batch(MIXED, LABELLED)
    torch.nn.init.normal_(conv.bias)
    return conv, torch.randn(batch.graphs.num_vertices, 3, device=DEVICE), batch


def test_copies_compute_the_same_output():
    conv, x, batch = build_layer_and_input()
    loaded = SchurConv(3, 4, LABELLED).to(DEVICE)
    loaded.load_state_dict(conv.state_dict())
    for other in (loaded, copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        assert torch.equal(other(x, batch), conv(x, batch))


def test_float64_and_autocast():
    conv, x, batch = build_layer_and_input()
    reference = copy.deepcopy(conv).double()
    expected = reference(x.double(), batch).cpu()
    assert expected.dtype == torch.float64
    oracle.assert_matches(conv(x, batch), expected)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = conv(x, batch)
    assert actual.dtype == torch.bfloat16
    oracle.assert_matches(actual, expected)
    for y in (actual, expected):
        y.sum().backward()
    assert conv.weight.grad.dtype == torch.float32
    oracle.assert_matches(conv.weight.grad, reference.weight.grad.cpu(), "bfloat16")


def test_compiles_fullgraph_with_bounded_recompilation():
    conv = SchurConv(3, 4, RINGS).to(DEVICE)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend=counter)
    generator = random.Random(0)
    for _ in range(30):
        batch = build_batch(generator.choices(MIXED, k=generator.randint(2, 6)))
        x = torch.randn(batch.graphs.num_vertices, 3, device=DEVICE)
        results = [layer(x, batch) for layer in (compiled, conv)]
        grads = [torch.autograd.grad(y.square().sum(), conv.weight) for y in results]
        torch.testing.assert_close(*zip(results, grads, strict=True))
    assert counter.frame_count <= 3


def test_trains_on_a_layout_first_seen_in_inference_mode():
    templates = [Template.path(2), Template.cycle(3)]
    with torch.inference_mode():
        build_batch(["C1CC1"], templates)
    buckets = build_batch(["C1CC1"], templates).buckets
    assert not any(t.is_inference() for t in (buckets.table, *buckets.row_to_whole.tensors()))
