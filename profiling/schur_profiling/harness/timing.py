"""Times several implementations of one job in interleaved rounds."""

import statistics
from collections.abc import Sequence

import torch

from schur_profiling.harness import machine
from schur_profiling.harness.machine import Action

_ROUNDS, _SLOW_ROUNDS = 7, 3
# Calls that take this long are not repeated, unless `seconds` allows all the rounds.
TIMED_ONCE_SECONDS = 1
MEDIAN_NOTE = f"Times are medians, but cases of over {TIMED_ONCE_SECONDS} s may be timed only once."

# The statistics of each side's seconds.
Times = dict[str, dict[str, float]]


def time_interleaved(actions: dict[str, Action], seconds: float, device: torch.device) -> Times:
    """Returns `summarize_samples` of each action's seconds per call. Drift affects all equally."""

    def time_calls(action: Action, call_count: int) -> float:
        def repeat_action() -> None:
            for _ in range(call_count):
                action()

        return machine.measure_seconds(repeat_action, device) / call_count

    def time_round(call_count: int) -> dict[str, float]:
        return {name: time_calls(action, call_count) for name, action in actions.items()}

    rounds = [time_round(1)]
    slowest = max(rounds[0].values())
    if call_count := int(seconds / _ROUNDS / slowest):
        rounds = [time_round(call_count) for _ in range(_ROUNDS)]
    elif slowest < TIMED_ONCE_SECONDS:
        rounds += [time_round(1) for _ in range(_SLOW_ROUNDS - 1)]
    return {name: summarize_samples([times[name] for times in rounds]) for name in actions}


def time_passes(
    passes: dict[str, Action], seconds: float, device: torch.device, capture: bool = False
) -> Times:
    """As `time_interleaved`. On a GPU it adds the device time as "kernels".

    With `capture`, that is measured under CUDA graph replay, inside `machine.use_side_stream`.
    """
    results = time_interleaved(passes, seconds, device)
    if device.type == "cuda":
        for name, times in results.items():
            if capture:
                times["kernels"] = machine.capture_timer(passes[name])()
            else:
                times["kernels"] = machine.measure_gpu_seconds(passes[name], times["most"], device)
    return results


def summarize_samples(samples: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "least": min(samples), "most": max(samples)}
