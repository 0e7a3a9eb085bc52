"""The model's variants, from the command line."""

import pytest

from schur_triton import load_model
from train.config.settings import build_settings

OVERRIDES = {
    "layer": "eigenvalue",
    "schur_at": "both",
    "overlap": 1,
    "update": "add",
    "instance_overlap": 2,
    "pair_maps": "linmaps",
    "readout": "additive",
    "wiring": "chain",
}


def test_variant_options_reach_the_model_config_and_are_inherited_by_init_from(run, tmp_path):
    tokens = [
        token
        for name, value in OVERRIDES.items()
        for token in ("--" + name.replace("_", "-"), value)
    ]
    assert run(*tokens, "--no-plots") == 0
    assert run("--init-from", tmp_path / "run", "--no-plots", out="next") == 0
    for name in ("run", "next"):
        assert (
            OVERRIDES.items()
            <= vars(load_model(tmp_path / name / "model.safetensors").config).items()
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--schur-at both --layer linmaps", "--schur-at both needs a Schur map"),
        ("--schur-at mlp --folded", "--folded needs a Linear"),
        ("--pair-maps complete --rings 18", "use a lower order or a smaller template"),
    ],
)
def test_invalid_variant_reports_an_error(run, capsys, options, message):
    assert run(*options.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides", [{"layer": "linmaps"}, {"schur_at": "mlp"}, {"schur_channels": 3}]
)
def test_an_option_that_needs_unfolded_weights_unfolds_the_preset(overrides):
    assert build_settings("zinc").folded
    assert not build_settings("zinc", **overrides).folded
