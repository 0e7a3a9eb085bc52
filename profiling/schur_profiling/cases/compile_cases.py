"""The calls whose kernels the compile check builds. None reads a kernel's result."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import networkx as nx
import torch
from torch import nn

from schur_kernels import (
    Buckets,
    Factors,
    Gathered,
    InstanceMaps,
    RowMap,
    Spectra,
    Spectrum,
    gather,
    group_weights,
    linmaps,
    schur,
    stage,
)
from schur_kernels.triton_backend.runtime.tables import write_table
from schur_triton import Graphs, SchurNet, match
from train.config.settings import build_settings
from train.data.dataset import Dataset, mean_absolute_error
from train.engine.prepare import build_model_config
from train.engine.trainer import Trainer
from train.inference.predictor import Predictor
from train.runtime.environment import RuntimeEnvironment, use_matmul_precision

PRECISIONS = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def call_every_op(precision: str, width: int, instance_count: int = 40) -> None:
    """Runs each op forward and backward, with each kind of epilogue and of norm."""
    buckets = Buckets(Spectra([Spectrum(torch.eye(3), (2, 1), (0, 0, 0))]), [instance_count])
    rows = torch.arange(buckets.num_rows)
    identity = RowMap.from_pairs(rows, rows, len(rows), len(rows))
    total = RowMap.from_ptr(torch.tensor([0, len(rows)]), len(rows))
    factored = InstanceMaps([Factors.from_matrices(torch.ones(2, 9, 3), [0] * 9)])

    def allocate(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=PRECISIONS[precision], requires_grad=True)

    x, weight, bias = allocate(len(rows), width), allocate(2, width, width), allocate(1, width)
    narrow, wide = (torch.empty(width, n * width, requires_grad=True) for n in (1, 2))
    norms: list[Any] = [nn.BatchNorm1d(width), nn.BatchNorm1d(width).eval(), nn.LayerNorm(width)]
    with use_matmul_precision("tf32" if precision == "tf32" else "ieee"):
        outputs = [gather(x, total, backend="triton"), linmaps(x, buckets, backend="triton")]
        for scatter, deterministic in ((None, True), (identity, True), (identity, False)):
            options: dict[str, Any] = {"deterministic": deterministic, "backend": "triton"}
            outputs.append(
                schur(x, buckets, weight, bias, gather=identity, scatter=scatter, **options)
            )
        outputs.append(schur(x, buckets, weight, maps=factored, backend="triton"))
        with group_weights(lambda: [narrow, wide], x, "triton"):
            for norm in norms:
                run = partial(stage, norm=norm, clamp=8.0, backend="triton")
                hidden = run([x, Gathered(x, identity)], wide, add=x)
                outputs.append(run([hidden], narrow, residual=x).gather(identity))
            rms = stage([x], narrow, nn.RMSNorm(width), backend="triton")
            outputs.append(stage([rms], narrow, torch.empty(width), backend="triton").tensor())
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def launch_run_kernels(precision: Any, preset: str) -> None:
    """Launches what a ZINC run of the preset compiles before its first step."""
    molecule = nx.path_graph(24)
    molecule.add_edges_from([(0, 5), (8, 13), (16, 20)])
    edge_index = torch.tensor(list(molecule.edges)).T
    features = {"x": torch.zeros(24).long(), "edge_attr": torch.ones(26).long()}
    data = SimpleNamespace(num_nodes=24, edge_index=edge_index, y=torch.zeros(1), **features)
    dataset = Dataset(
        name="zinc",
        graphs=Graphs.from_data([data] * 256),
        splits={"train": torch.arange(256)},
        vertex_types=(28,),
        edge_types=(4,),
        metric="mae",
        score=mean_absolute_error,
    )
    settings, device = build_settings("zinc", preset), torch.device("cpu")
    model = SchurNet(build_model_config(dataset, settings), "triton")
    graphs = match(dataset.graphs, model.config.templates)
    runtime = RuntimeEnvironment(device, "triton", precision, uses_cuda_graphs=True)
    Trainer(model, graphs, dataset, settings, runtime).launch_kernels()
    Predictor(model, graphs, runtime).launch_kernels()
    write_table([0], device)  # Only a capture launches it.


PRESET_CASES = {
    preset: partial(launch_run_kernels, preset=preset) for preset in ("paper", "default")
}
CASES: dict[str, Callable[[str], None]] = {
    **PRESET_CASES,
    "ops": partial(call_every_op, width=128),
    "wide-ops": partial(call_every_op, width=512),
    "unaligned-ops": partial(call_every_op, width=33),
}
