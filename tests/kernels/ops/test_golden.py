"""The ops against the recorded outputs of the authors' library."""

import json

import pytest
import torch

from schur_kernels import Buckets, linmaps, readout, schur
from schur_triton.templates.spectra import get_spectra
from schur_triton.templates.template import Template
from tests.kernels.ops.test_gather import build_domains, gather_overlaps
from tests.modes import DEVICE

MOLECULES = ["naphthalene", "norbornane", "cubane", "isohexane", "bicyclo_1_1_0_butane"]


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def run_case(case, domains_by_name, x, weight, backend):
    sources = domains_by_name[case["source"]]
    if case["op"] == "gather":
        orders = case["source_order"], case["target_order"]
        return gather_overlaps(
            x, sources, domains_by_name[case["target"]], *orders, case["min_overlaps"], backend
        )
    if case["target_order"] == 0:
        return readout(x, build_domains(sources).ptr.to(DEVICE), backend=backend)
    ring = Template.cycle(int(case["source"].removeprefix("cycle")))
    buckets = Buckets(get_spectra((ring,)), [len(sources)], DEVICE)
    if case["op"] == "linmaps":
        return linmaps(x, buckets, backend=backend)
    return schur(x, buckets, weight, backend=backend)


@pytest.mark.parametrize("molecule", MOLECULES)
def test_outputs_and_gradients(shared, backend, molecule):
    golden = json.loads((shared / "golden" / f"{molecule}.json").read_text())
    cases = [case for case in golden["cases"] if case["op"] != "schur_with_bias"]
    assert cases
    for case in cases:
        x = to_tensor(case["input"]).view(-1, 2).requires_grad_()
        weight = to_tensor(case.get("weight", [])).requires_grad_()
        y = run_case(case, golden["domains"], x, weight, backend)
        if "grad_output" in case:
            y.backward(to_tensor(case["grad_output"]).view(y.shape))
        tolerance = 1e-4 if case["op"] == "schur" else 0
        for name, actual in {"output": y, "grad_input": x.grad, "grad_weight": weight.grad}.items():
            if name in case:
                expected = to_tensor(case[name]).view(-1, *actual.shape[1:])
                torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
