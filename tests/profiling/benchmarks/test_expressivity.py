import json
from itertools import product

import networkx as nx
import pytest
import torch

from schur_profiling.benchmarks import expressivity
from schur_profiling.cases.hard_graphs import Group
from schur_profiling.cli.main import main
from schur_triton import SchurNet

SKIPS = 2, 3, 4, 5, 6, 9, 11, 12, 13, 16


def build_torus(steps):
    moves = product(range(4), range(4), steps)
    return nx.Graph((4 * i + j, (i + a) % 4 * 4 + (j + b) % 4) for i, j, (a, b) in moves)


# Both are strongly regular with the parameters (16, 6, 2, 2).
ROOKS, SHRIKHANDE = (
    build_torus([(0, 1), (0, 2), (1, 0), (2, 0)]),
    build_torus([(0, 1), (1, 0), (1, 1)]),
)
PAIR = Group("pair", [ROOKS, SHRIKHANDE])


def count_pair(ring_size, **arguments):
    options = expressivity.Options([f"ring:{ring_size}"], **arguments)
    return expressivity.count_distinguished([PAIR], options)["pair"]


def write_csl(root):
    graphs = [nx.circulant_graph(41, [1, skip]) for skip in SKIPS]
    codes = [nx.to_graph6_bytes(graph, header=False).decode().strip() for graph in graphs]
    (root / "expressivity").mkdir()
    lines = ["graph6,label", *(f"{code},{label}" for label, code in enumerate(codes))]
    (root / "expressivity" / "csl.csv").write_text("\n".join([*lines, lines[1]]))


def run_expressivity(root, *options):
    return main(["expressivity", "--root", str(root), "--out", str(root / "out"), *options])


def test_rings_distinguish_all_csl_classes(tmp_path):
    write_csl(tmp_path)
    assert run_expressivity(tmp_path, "--sets", "csl") == 0
    counts = json.loads((tmp_path / "out" / "expressivity.json").read_text())["sets"]["CSL classes"]
    assert counts["apart"] == {"GIN": 0, "Linmaps": 10, "Schur": 10, "Complete": 10}
    assert (counts["total"], counts["control"]) == (10, 0)


@pytest.mark.parametrize(("ring", "expected"), [(3, 0), (4, 1)])
def test_shrikhande_and_rooks_graph_differ_in_squares_and_not_in_triangles(ring, expected):
    counts = count_pair(ring)
    assert [counts.apart[model] for model in expressivity.MODELS] == [
        0,
        expected,
        expected,
        expected,
    ]
    assert counts.control == 0


def test_control_detects_dependence_on_vertex_order(monkeypatch):
    def first_edge(self, batch):
        graphs = batch.graphs
        return (graphs.edges - graphs.edges // 16 * 16).view(len(graphs), -1).to(torch.float64)

    monkeypatch.setattr(SchurNet, "forward", first_edge)
    assert count_pair(3).control == 3 * 2


def test_graphs_with_too_many_instances_count_for_no_model():
    counts = count_pair(4, max_instances=20)
    assert (counts.total, counts.left_out, counts.apart.total()) == (1, 1, 0)


def test_missing_and_corrupt_files_are_reported(tmp_path, capsys):
    write_csl(tmp_path)
    assert run_expressivity(tmp_path) == 1
    assert "sr16622.g6 is missing" in capsys.readouterr().err
    (tmp_path / "expressivity" / "csl.csv").write_text("graph6,label\nhzK,0")
    assert run_expressivity(tmp_path) == 1
    assert "csl.csv cannot be read" in capsys.readouterr().err
