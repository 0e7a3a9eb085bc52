"""A run's settings, with their options and presets. Light to import, for `--help`."""

# The calls in the defaults return `dataclasses.field`.
# ruff: noqa: RUF009

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from train.config.argument_types import below_one, non_negative, restrict_type, seed_type, uint32
from train.config.templates import TEMPLATE_SYNTAX, parse_sizes, parse_template_token

Layer = Literal["schur", "linmaps", "complete", "eigenvalue"]
SchurAt = Literal["messages", "state", "linmaps", "both", "mlp"]
Update = Literal["concat", "add"]
PairMaps = Literal["none", "linmaps", "schur", "complete"]
Norm = Literal["batch", "layer", "rms"]
Schedule = Literal["linear", "cosine", "plateau", "step", "constant"]
Preset = Literal["default", "paper", "paper-tu"]
Backend = Literal["auto", "triton", "torch"]
Precision = Literal["auto", "fp32", "tf32", "bf16"]
Task = Literal["regression", "binary", "multiclass"]

# Versions the rules for features, labels, splits and unseen categories. Each run stores it.
DATA_VERSION = 2


def _declare_option(group: str, default: Any, description: str, /, *args: Any, **spec: Any) -> Any:
    """Declares a field and its option.

    Args:
        args: Optionally the option's `metavar`, and then its `type`.
        spec: Other arguments of `add_argument`. Both override what the annotation implies.
    """
    spec |= dict(zip(("help", "metavar", "type"), (description, *args), strict=False))
    return field(default=default, metadata={"group": group, "argument": spec})


# The sections of `--help`.
_data = partial(_declare_option, "data")
_table = partial(_declare_option, "your own molecules")
_model = partial(_declare_option, "model")
_training = partial(_declare_option, "training")
_output = partial(_declare_option, "output")
_hardware = partial(_declare_option, "hardware")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. The defaults are the default preset.

    Each field is also an option of `python -m train`, and a key of its TOML files. The annotation
    gives the parser: see `train.config.options.build_argument_spec`. A field with the name of one
    in `ModelConfig` is passed to the model. See `STORED_DEFAULTS` before adding one.
    """

    data: str | None = _data(
        None,
        "a file of molecules (CSV, TSV, xlsx, SDF, .smi); zinc, zinc-full, hiv, any ogbg-mol* "
        "or a TU set such as nci1; without it, molecules that RDKit ships (no network)",
        nargs="?",
        default=None,
        metavar="DATA",
    )
    root: Path | None = _data(None, "where data is read or downloaded", default=None, metavar="DIR")
    limit: int | None = _data(None, "use the first N graphs of each split")
    data_version: int = _data(
        DATA_VERSION,
        "the rules for features, labels and splits; 1 is for stored runs of release 0.3",
        type=restrict_type(int, f"from 1 to {DATA_VERSION}", lambda n: 0 < n <= DATA_VERSION),
    )

    target: Sequence[str] = _table((), "what to predict; empty cells are unknown", "COLUMN")
    task: Sequence[Task] = _table((), "one for all targets or one each; default: by the labels")
    log10: Sequence[str] = _table((), "learn the logarithm of these targets", "COLUMN")
    split: Literal["random", "scaffold"] = _table("random", "80/10/10; default: random")
    split_column: str | None = _table(None, "says train, val or test for each row")
    split_seed: int = _table(0, "for the split alone; default: 0", type=uint32)
    skip_invalid: bool = _table(False, "report invalid rows and skip them", action="store_true")
    smiles_column: str | None = _table(None, "default: smiles, in any letter case")
    encoding: str | None = _table(None, "such as utf-16 or cp1252; default: utf-8")
    decimal: Literal[".", ","] | None = _table(None, ". or ,; default: by the labels", "MARK")

    preset: Preset = _model("default", "the authors' model and recipe: for ZINC, for TU sets")
    layer: Layer = _model(
        "schur", "linmaps: no Schur map; complete: all equivariant maps; eigenvalue: shared weights"
    )
    folded: bool = _model(False, "train folded Schur weights")
    width: int = _model(32, "channels of each state")
    depth: int = _model(4, "rounds of message passing")
    rings: tuple[int, ...] = _model(
        (3, 4, 5, 6, 7, 8), "ring sizes, such as 3-8,11", "SIZES", parse_sizes
    )
    templates: Sequence[str] = _model(
        (), f"in place of the preset's rings: {TEMPLATE_SYNTAX}", "WORD", parse_template_token
    )
    max_instances: int | None = _model(None, "most copies of a template in one graph")
    schur_at: SchurAt = _model(
        "messages",
        "what the Schur map reads; state, linmaps and both are the paper's Simple, Linmap "
        "and Complete Schur-Net; mlp: in place of the MLP",
    )
    overlap: int = _model(
        2,
        "atoms that a bond must share with a ring to exchange messages: 1 or 2",
        type=restrict_type(int, "1 or 2", lambda value: value in (1, 2)),
    )
    update: Update = _model("concat", "how a state joins its messages; add is GIN's")
    instance_overlap: int = _model(
        0,
        "ring-to-ring messages through shared atoms (1) or bonds (2); 0: none",
        type=restrict_type(int, "0, 1 or 2", lambda value: value in (0, 1, 2)),
    )
    pair_maps: PairMaps = _model("none", "add ring states of order 2, under these")
    readout: Literal["sum", "mean", "additive"] = _model("sum", "over each graph's atoms")
    wiring: Literal["parallel", "chain"] = _model("parallel", "of a round; chain is lighter")
    norm: Norm = _model("batch", "default: batch, or layer at --batch-size 1")
    norm_clamp: float = _model(
        8.0,
        "BatchNorm's limit in evaluation, in deviations; 0: none; default: 8",
        type=non_negative,
    )
    schur_channels: int = _model(2, "the Schur map's width, in widths")
    head_norm: bool = _model(False, "BatchNorm after the readout")
    readout_scale: float = _model(0.05, "multiplies each graph's sums")
    average_instances: bool = _model(
        False, "take the mean over the rings at an atom or bond, not the sum"
    )
    dropout: float = _model(0.0, "share dropped before the output layer", "P", below_one)

    epochs: int = _training(60, "passes over the training split")
    patience: int | None = _training(None, "stop after N epochs with no better validation")
    lr: float = _training(0.01, "peak learning rate", "LR")
    schedule: Schedule = _training("linear", "how the learning rate falls")
    optimizer: Literal["muon", "adam"] = _training("muon", "of the hidden matrices")
    weight_decay: float = _training(0.1, "Muon's", type=non_negative)
    max_grad_norm: float = _training(1.0, "gradients are clipped to this")
    freeze_norms: float = _training(
        0.0, "last share of epochs, with BatchNorm fixed", "P", below_one
    )
    batch_size: int = _training(128, "most graphs in a step")
    seed: int = _training(0, "for the weights and the shuffling; default: 0", type=seed_type)
    negative_share: float = _training(
        1.0,
        "where positives are rare: an epoch takes them all, and this share of the rest",
        type=restrict_type(float, "above 0 and at most 1", lambda value: 0 < value <= 1),
        metavar="P",
    )
    seeds: Sequence[int] = _training((), "a run for each, and their mean", type=seed_type)
    folds: int = _training(
        0,
        "cross-validate, the paper's way and unbiased",
        type=restrict_type(int, "0 or at least 3", lambda value: value == 0 or value >= 3),
        metavar="K",
    )
    paper_folds_only: bool = _training(
        False, "half the runs: no validation folds", action="store_true"
    )
    init_from: Path | None = _training(None, "start from that run's model and weights", "RUN")

    checkpoint_seconds: float = _output(60.0, "between saves; default: 60", "S", non_negative)
    plots: bool = _output(True, "curves.png and test.png")
    tensorboard: bool = _output(False, "log to RUN/tensorboard too")

    device: str = _hardware(
        "auto", "cpu, cuda, cuda:1 and so on; default: a GPU if there is one", "DEVICE"
    )
    backend: Backend = _hardware("auto", "triton on a CPU is interpreted")
    precision: Precision = _hardware("auto", "of training; default: by the device")


def list_setting_names(group: str) -> list[str]:
    """Returns the names of the settings in one section of `--help`."""
    return [setting.name for setting in fields(Settings) if setting.metadata["group"] == group]


# ZINC's rare atoms lie far out in a few channels, and a clamp of 8 costs 5% in validation MAE.
_WIDE_CLAMP = 32.0

PRESETS = {
    "default": Settings(),
    "paper": Settings(
        preset="paper",
        width=128,
        schur_channels=4,
        head_norm=True,
        norm_clamp=_WIDE_CLAMP,
        readout_scale=1.0,
        optimizer="adam",
        weight_decay=0.0,
        schedule="plateau",
        epochs=1000,
        batch_size=256,
    ),
}
# Appendix I gives two sizes, the smaller for "a smaller dataset".
PRESETS["paper-tu"] = replace(
    PRESETS["paper"],
    preset="paper-tu",
    width=64,
    rings=(3, 4, 5, 6),
    dropout=0.5,
    schedule="step",
    epochs=300,
    batch_size=128,
    folds=10,
)
_SMALL_TU = {"width": 32, "schur_channels": 2, "batch_size": 32}

# Where the default preset differs on a data set.
_LIGHT: dict[str, Any] = {"layer": "eigenvalue", "folded": True, "wiring": "chain"}
_ZINC = _LIGHT | {
    "rings": tuple(range(3, 19)),
    "readout": "additive",
    "width": 56,
    "depth": 5,
    "lr": 0.006,
    "weight_decay": 0.08,
    "freeze_norms": 0.75,
    "norm_clamp": _WIDE_CLAMP,
    "epochs": 200,
}
_MOLHIV = _LIGHT | {
    "readout": "mean",
    "width": 64,
    "depth": 2,
    "lr": 0.005,
    "negative_share": 0.2,
    "epochs": 15,
}
_DEFAULTS_BY_DATA: dict[str, dict[str, Any]] = {
    "zinc": _ZINC,
    "nci-5k": {"depth": 2, "epochs": 20, "batch_size": 64},
    "ogbg-molhiv": _MOLHIV,
}


def build_settings(data: str, /, preset: str = "default", **overrides: Any) -> Settings:
    """Returns `preset` for the data set named `data`, with `overrides` applied."""
    data_defaults = _DEFAULTS_BY_DATA.get(data, {}) if preset == "default" else {}
    if preset == "paper-tu" and data in ("MUTAG", "PTC_MR"):
        data_defaults = _SMALL_TU
    needs_unfolded = overrides.get("layer") == "linmaps" or overrides.get("schur_at") == "mlp"
    if needs_unfolded or "schur_channels" in overrides:
        overrides = {"folded": False} | overrides
    if overrides.get("templates"):
        overrides = {"rings": ()} | overrides
    if overrides.get("batch_size") == 1:
        # Batch statistics of one graph erase the differences between graphs.
        overrides = {"norm": "layer"} | overrides
    return replace(PRESETS[preset], **data_defaults | overrides)
