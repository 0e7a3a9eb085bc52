import pytest
import torch
from torch import nn

from schur_kernels import gather
from schur_triton import SchurConv, Template, TensorConv, TransferConv, assert_equivariant
from tests.modes import DEVICE
from tests.schur_triton.molecules import MIXED, build_batch

TEMPLATES = (
    Template.cycle(4),
    Template.star(4),
    Template.branched_ring(6, [0]),
    Template.from_smiles("n1ccccc1", {"C": 6, "N": 7}),
)


@pytest.mark.parametrize("source", ["vertex", "edge", "instance"])
@pytest.mark.parametrize("target", ["vertex", "edge", "instance"])
def test_accepts_schur_conv(source, target):
    conv = SchurConv(2, 3, TEMPLATES, source, target)
    before = conv.weight.clone()
    assert_equivariant(conv.to(DEVICE), build_batch(MIXED, TEMPLATES), 2, source, target)
    assert torch.equal(conv.weight.cpu(), before)


@pytest.mark.parametrize(("first", "second"), [(0, 2), (2, 0), (1, 2), (2, 2)])
def test_accepts_transfer_conv_at_other_orders(first, second):
    orders = {"source_order": first, "target_order": second}
    conv = TransferConv(2, 3, "instance", **orders).to(DEVICE)
    assert_equivariant(conv, build_batch(MIXED, TEMPLATES), 2, "instance", trials=2, **orders)


def test_accepts_order_two_source_with_vertex_target():
    conv = TensorConv(2, 3, TEMPLATES, "linmaps", in_order=2, out_order=1, target="vertex")
    batch = build_batch(MIXED, TEMPLATES)
    assert_equivariant(conv.to(DEVICE), batch, 2, "instance", "vertex", source_order=2, trials=2)


@pytest.mark.parametrize("axis", [0, 1])
def test_detects_non_equivariance_on_either_order_two_axis(axis):
    benzene = build_batch(["c1ccccc1"], [Template.cycle(6)])

    def rolled(x, batch):
        return x.view(6, 6).roll(1, axis).view(-1, 1)

    with pytest.raises(AssertionError, match="not equivariant"):
        assert_equivariant(rolled, benzene, 1, "instance", source_order=2)


def test_accepts_function_with_graph_target():
    def layer(x, batch):
        return gather(x * batch.graphs.x, batch.vertex_to_graph)

    assert_equivariant(layer, build_batch(MIXED, TEMPLATES), 2, target="graph", dtype=torch.float32)


class BiasByPosition(nn.Module):
    """Equivariant only while its bias is still zero."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(6, 1))

    def forward(self, x, batch):
        return (x.view(-1, 6, 1) + self.bias.to(x.device)).view(-1, 1)


def test_detects_non_equivariant_layers():
    benzene = build_batch(["c1ccccc1"], [Template.cycle(6)])
    for layer, level in [
        (BiasByPosition(), "instance"),
        (lambda x, batch: x.roll(1, 0), "instance"),  # Commutes with the rotations alone.
        (lambda x, batch: x[batch.graphs.edges[:, 0]], "edge"),
        (lambda x, batch: x * torch.nan, "vertex"),
    ]:
        with pytest.raises(AssertionError, match="not equivariant"):
            assert_equivariant(layer, benzene, 1, level)


def test_rejects_vacuous_or_inconsistent_arguments():
    with pytest.raises(ValueError, match=r"no instance of Template.cycle\(4\)"):
        assert_equivariant(lambda x, batch: x, build_batch(["CC"], TEMPLATES), 1)
    with pytest.raises(ValueError, match="source_order=2 needs source='instance'"):
        assert_equivariant(lambda x, batch: x, build_batch(MIXED, TEMPLATES), 1, source_order=2)
    with pytest.raises(ValueError, match="target='graph' has 7"):
        assert_equivariant(lambda x, batch: x, build_batch(MIXED, TEMPLATES), 1, target="graph")
