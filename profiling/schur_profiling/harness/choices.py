"""The names of what can be benchmarked. It does not import torch, so that `--help` is fast."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal, Self

from train.config.settings import Layer, Precision, Settings

Kind = Literal["ours", "eager", "captured", "compiled", "gine"]


@dataclass(frozen=True)
class Implementation:
    """One implementation of training. A `precision` of None selects the run's.

    The layer "schur" selects the run's Schur map, which may be the complete or eigenvalue layer.
    If `frozen`, its BatchNorms use their running statistics in every step.
    """

    kind: Kind
    layer: Layer = "schur"
    folded: bool = False
    precision: Precision | None = None
    frozen: bool = False

    def apply_to(self, settings: Settings) -> Settings:
        precision = self.precision or settings.precision
        if self.layer == "linmaps":
            settings = replace(settings, layer="linmaps", schur_at="messages")
        elif settings.layer == "linmaps":
            settings = replace(settings, layer=self.layer)
        return replace(
            settings, folded=self.folded, precision=precision, freeze_norms=float(self.frozen)
        )

    def split_phases(self, settings: Settings) -> list[tuple[Self, float]]:
        """Returns the unfrozen and the frozen variant, each with its fraction of the epochs."""
        frozen_fraction = math.floor(settings.freeze_norms * settings.epochs) / settings.epochs
        if self.kind == "gine" or settings.norm != "batch":
            frozen_fraction = 0
        phases = (False, 1 - frozen_fraction), (True, frozen_fraction)
        return [(replace(self, frozen=frozen), weight) for frozen, weight in phases if weight]


BASELINE_KINDS: tuple[Kind, ...] = ("eager", "captured", "compiled")
MODEL_VARIANTS = {
    "schur": Implementation("ours"),
    "folded": Implementation("ours", folded=True),
    "linmaps": Implementation("ours", "linmaps"),
}
IMPLEMENTATIONS = {
    **MODEL_VARIANTS,
    **{
        f"{kind}-{name}": replace(variant, kind=kind)
        for kind in BASELINE_KINDS
        for name, variant in MODEL_VARIANTS.items()
    },
    "gine": Implementation("gine"),
}

OPS = ("schur", "gather-schur-scatter", "gather", "linmaps", "readout", "stage")
PATHS = ("ops", "pyg")
# Each layer's approximate memory on molecules, as a multiple of an op's.
LAYERS = {
    "schur-1": 1,
    "complete": 1,
    "eigenvalue": 1,
    "schur-2": 10,
    "linmaps-1-2": 10,
    "linmaps-2-2": 30,
    "linmaps-2-1": 5,
    "transfer-0-0": 1,
    "transfer-0-1": 1,
    "transfer-0-2": 5,
    "transfer-1-0": 1,
    "transfer-1-1": 3,
    "transfer-1-2": 10,
    "transfer-2-0": 5,
    "transfer-2-1": 10,
    "transfer-2-2": 20,
}

INPUTS = {
    "one-molecule": "imatinib, rings 3-8, width 24",
    "one-molecule-wide": "the same at width 300",
    "molecules": "a batch of 4,096, rings 3-8, width 24",
    "molecules-wide": "a batch of 256, rings 3-8, width 300",
    "proteins": "256 graphs of PROTEINS, rings 3-6, width 24",
    "imdb-binary": "256 graphs of IMDB-BINARY, rings 3-6, width 24",
    "macrocycles": "32 cyclic peptides of 300 atoms, rings 3-8 and 90, width 24",
    "50-templates": "128 molecules, 50 trees and branched rings, width 24",
    "million-vertices": "one honeycomb, rings 3-8, width 8",
    "file": "a CSV file of 4,096 molecules, one epoch at width 32 and depth 2",
}

GRAPH_SETS = ("csl", "strongly-regular", "brec")

# "rings" is the model's six sizes together.
TEMPLATE_NAME = re.compile(r"rings|(cycle|path|star|branched)-([3-9]|[1-9][0-9])")
