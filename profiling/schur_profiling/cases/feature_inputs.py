"""Inputs that nothing was tuned to, each also at a tenth of its size."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import torch

from schur_triton import Graphs, Template, match
from train.data import load
from train.featurizers.structures import parse_structures

CATEGORIES = 4
_RINGS = tuple(map(Template.cycle, range(3, 9)))
# The data set, the graph count, the templates (None: the 50 templates) and the width.
_DATASET_INPUTS = {
    "molecules": (None, 4096, _RINGS, 24),
    "molecules-wide": (None, 256, _RINGS, 300),
    "proteins": ("proteins", 256, _RINGS[:4], 24),
    "imdb-binary": ("imdb-binary", 256, _RINGS[:4], 24),
    "50-templates": (None, 128, None, 24),
}


class Input(NamedTuple):
    """networkx is timed on `sample`, and scaled up by the number of edges."""

    graphs: Graphs
    sample: Graphs
    templates: tuple[Template, ...]
    width: int


def build_input(name: str, scale: float, root: Path | None) -> Input:
    """Returns the input at `scale` times its size, with random features and labels."""
    unlabeled, generator = _build_unlabeled(name, scale, root), torch.Generator().manual_seed(0)
    graphs = unlabeled.graphs
    x, edge_attr = (
        torch.randint(CATEGORIES, (rows, 1), generator=generator)
        for rows in (graphs.num_vertices, graphs.num_edges)
    )
    y = torch.randn(len(graphs), 1, generator=generator)
    return unlabeled._replace(graphs=replace(graphs, x=x, edge_attr=edge_attr, y=y))


def _build_unlabeled(name: str, scale: float, root: Path | None) -> Input:
    if name == "macrocycles":
        return _build_macrocycles(scale)
    if name == "million-vertices":
        return Input(_build_honeycomb(1e6 * scale), _build_honeycomb(400), _RINGS, 8)
    if name.startswith("one-molecule"):
        imatinib = _parse_copies("Cc1ccc(cc1Nc1nccc(n1)-c1cccnc1)NC(=O)c1ccc(cc1)CN1CCN(C)CC1", 1)
        return Input(imatinib, imatinib, _RINGS, 300 if name.endswith("wide") else 24)
    data, graph_count, rings, width = _DATASET_INPUTS[name]
    graphs = _sample_evenly(load(data, root).graphs, graph_count * scale)
    templates = rings or _build_fifty_templates()
    return Input(graphs, _sample_evenly(graphs, len(graphs) / 32), templates, width)


def _sample_evenly(graphs: Graphs, count: float) -> Graphs:
    """Samples evenly from all of `graphs`, since some data sets are sorted."""
    middles = (torch.arange(count := max(round(count), 1)) + 0.5) * len(graphs) / count
    return match(graphs, [Template.path(1)]).select(middles.long()).graphs


def _parse_copies(smiles: str, copies: int) -> Graphs:
    return parse_structures([smiles] * copies, "smiles", "ogb").arrays.graphs()


def _build_macrocycles(scale: float) -> Input:
    """Cyclic peptides of 30 histidines, with the macrocycle among the templates."""
    residues, side = max(round(30 * scale), 3), "C(Cc1cnc[nH]1)"
    smiles = f"N2{side}" + f"C(=O)N{side}" * (residues - 1) + "C2=O"
    templates = (*_RINGS, Template.cycle(3 * residues))
    return Input(_parse_copies(smiles, 32), _parse_copies(smiles, 1), templates, 24)


def _build_honeycomb(vertices: float) -> Graphs:
    side = max(round(vertices**0.5), 4)
    grid = torch.arange(side * side).view(side, side)
    has_rung = (grid // side + grid % side)[:-1] % 2 == 0
    along = torch.stack([grid[:, :-1], grid[:, 1:]]).flatten(1)
    rungs = torch.stack([grid[:-1][has_rung], grid[1:][has_rung]])
    return Graphs.from_edge_index(torch.cat([along, rungs], 1), side * side)


def _build_fifty_templates() -> tuple[Template, ...]:
    """The smallest trees and graphs of one ring that a molecule could contain."""
    shapes = (
        graph
        for graph in nx.graph_atlas_g()
        if len(graph) >= max(graph.number_of_edges(), 3)
        and nx.is_connected(graph)
        and max(degree for _, degree in graph.degree) <= 4
    )
    return tuple(map(Template, islice(shapes, 50)))
