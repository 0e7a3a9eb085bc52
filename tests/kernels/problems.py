"""Small Schur problems with random maps, and their oracle."""

import networkx as nx
import torch

from schur_kernels import Buckets, RowMap, schur
from schur_triton.templates.spectra import get_spectra
from schur_triton.templates.template import Template
from tests import oracle
from tests.modes import DEVICE

BRANCHED = Template(nx.Graph([(0, 1), (1, 2), (2, 3), (3, 4), (4, 0), (0, 5)]))
MIXED = (Template.cycle(3), Template.cycle(4), BRANCHED, Template.cycle(6), Template.cycle(8))


def build_random_map(num_sources, num_targets, pairs):
    """Returns a map, with repeated pairs and empty lists, and its dense matrix."""
    pairs = pairs if num_sources and num_targets else 0
    source, target = (torch.randint(max(rows, 1), (pairs,)) for rows in (num_sources, num_targets))
    source, target = (torch.cat([rows, rows[:3]]) for rows in (source, target))
    dense = torch.zeros(num_targets, num_sources, dtype=torch.float64)
    dense.index_put_((target, source), torch.tensor(1.0).double(), accumulate=True)
    return RowMap.from_pairs(source, target, num_sources, num_targets).to(DEVICE), dense


class Problem:
    def __init__(
        self, templates=MIXED, counts=(11, 0, 6, 7, 0), channels=(8, 16), sources=None, targets=None
    ):
        self.templates, self.counts = templates, counts
        spectra = get_spectra(tuple(templates))
        self.buckets = Buckets(spectra, counts, DEVICE)
        rows = self.buckets.num_rows
        self.gather = self.scatter = None
        if sources is not None:
            self.gather, self.dense_gather = build_random_map(sources, rows, 2 * rows)
        if targets is not None:
            self.scatter, self.dense_scatter = build_random_map(rows, targets, 2 * rows)
        self.inputs = [
            torch.randn(rows if sources is None else sources, channels[0]),
            torch.randn(spectra.num_eigenspaces, *channels),
            torch.randn(spectra.num_orbits, channels[1]),
        ]

    def make_leaves(self, dtype=torch.float32):
        return [tensor.to(DEVICE, dtype).detach().requires_grad_() for tensor in self.inputs]

    def run(self, x, weight, bias=None, **options):
        maps = {"gather": self.gather, "scatter": self.scatter}
        return schur(x, self.buckets, weight, bias, **maps, **options)

    def run_oracle(self, x, weight, bias=None):
        x = self.dense_gather @ x if self.gather else x
        y = oracle.schur(x, self.templates, self.counts, weight, bias)
        return self.dense_scatter @ y if self.scatter else y
