import json
from contextlib import nullcontext

import nvtx
import pytest

from schur_profiling.harness.span_times import Event, SpanTime, sum_span_times

SMALL = "trace --width 4 --depth 2 --batch-size 4 --steps 3"


@pytest.mark.parametrize("option", ["", "--nvtx-only"])
def test_ranges_nest_and_reach_nvtx(read_profile, tmp_path, monkeypatch, option):
    marked = []
    monkeypatch.setattr(nvtx, "annotate", lambda name: marked.append(name) or nullcontext())
    record, text = read_profile(f"{SMALL} {option}")
    calls = {"/".join(span["path"]): span["calls"] for span in record["spans"]}
    assert calls["epoch"] == 1
    for inner in ("", "/batch", "/forward/layer 1/schur", "/backward", "/optimizer"):
        assert calls[f"epoch/step{inner}"] == 3
    assert calls["epoch/step/backward/schur backward"] == 6
    assert len(marked) == sum(calls.values())
    assert "| . . . layer 1 " in text

    path = tmp_path / "out" / "trace.chrome.json"
    assert path.exists() == (not option)
    if path.exists():
        events = json.loads(path.read_text())["traceEvents"]
        assert {"optimizer", "aten::mm"} <= {event.get("name") for event in events}


def test_the_layer_option_reaches_the_model(read_profile):
    record, _ = read_profile(f"{SMALL} --layer linmaps --nvtx-only")
    assert {"stage", "schur"} & {span["path"][-1] for span in record["spans"]} == {"stage"}


def test_times_add_up_by_path():
    events = [
        Event("op", 1, 3, device=1),
        Event(None, 1.5, 2, device=4),
        Event("step", 0, 10),
        Event("other", 10, 11),
        Event("step", 11, 15),
        Event("late", 11, 12),
        Event("op", 12, 15),
        Event(None, 16, 17, device=100),
    ]
    assert sum_span_times(events) == [
        SpanTime(("step",), calls=2, host=14, own=8, device=5),
        SpanTime(("step", "op"), calls=2, host=5, own=5, device=5),
        SpanTime(("step", "late"), calls=1, host=1, own=1),
        SpanTime(("other",), calls=1, host=1, own=1),
    ]
