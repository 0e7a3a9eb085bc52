import json

import pytest
import torch

from schur_profiling.cli import main as cli
from tests.modes import needs_triton

pytestmark = needs_triton


def test_a_candidate_is_kept_only_if_it_is_faster_and_fits():
    from triton.runtime.errors import OutOfResources

    from schur_profiling.benchmarks.tune import choose_tiles

    tiles = {"linear": 10.0, "schur": 10.0}

    def time_step():
        if tiles["schur"] == 1:
            raise OutOfResources(2, 1, "shared memory")
        return sum(tiles.values())

    candidates = [("linear", 8), ("linear", 9), ("schur", 1), ("schur", 9.999)]
    trials = choose_tiles(tiles, candidates, time_step)
    assert tiles == {"linear": 8, "schur": 10}
    assert [trial["kept"] for trial in trials] == [False, True, False, False, False]
    assert trials[3]["seconds"] is None


def test_stored_tiles_replace_the_defaults(tmp_path, monkeypatch):
    from schur_kernels.triton_backend.runtime import tiles

    path, load = tmp_path / "tiles.json", tiles.load_tiles.__wrapped__
    monkeypatch.setattr(tiles, "get_tiles_path", lambda _: path)
    defaults, tuned = load(torch.device("cuda")), tiles.Tile(128, 64, 8, 32, 4)
    path.write_text(json.dumps({"tf32": {"linear": tuned}}))
    assert load(torch.device("cuda")) == defaults | {"tf32": defaults["tf32"] | {"linear": tuned}}
    path.write_text("{")
    with pytest.raises(ValueError, match="not a table of tiles; delete it"):
        load(torch.device("cuda"))


def test_tune_needs_a_gpu(data, tmp_path, capsys):
    assert cli.main(["tune", *data, "--device", "cpu", "--out", str(tmp_path)]) == 1
    assert "tune needs a GPU" in capsys.readouterr().err
