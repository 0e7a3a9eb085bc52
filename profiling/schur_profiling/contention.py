"""Time CPU training jobs that run at once against one job alone. Use an idle machine.

Other arguments go to `python -m train`. Set GOMP_SPINCOUNT or OMP_WAIT_POLICY to compare policies.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from train.cli.train import run_command
from train.config.options import count
from train.errors import UserError


class Timing(NamedTuple):
    command_seconds: float
    training_seconds: float


def time_job(arguments: Sequence[str]) -> Timing:
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "run")
        options = ["--device", "cpu", "--out", str(output_directory)]
        command = [sys.executable, "-m", "train", *arguments, *options]
        start = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise UserError(f"{' '.join(command)} failed:\n{process.stderr.strip()}")
        lines = (output_directory / "metrics.jsonl").read_text().splitlines()
    return Timing(seconds, sum(json.loads(line)["train_seconds"] for line in lines))


def time_concurrent_jobs(arguments: Sequence[str], job_count: int) -> Timing:
    """Returns the slowest job's times."""
    with ThreadPoolExecutor(job_count) as pool:
        return Timing(*map(max, zip(*pool.map(time_job, [arguments] * job_count), strict=True)))


def compare_jobs(arguments: Sequence[str], job_count: int, round_count: int) -> None:
    time_job([*arguments, "--epochs", "1"])  # Fills the caches of data and matches.
    rounds = [
        (time_job(arguments), time_concurrent_jobs(arguments, job_count))
        for _ in range(round_count)
    ]
    for index, name in enumerate(("Whole command", "Training epochs")):
        alone, concurrent = (
            [timing[index] for timing in side] for side in zip(*rounds, strict=True)
        )
        ratio = statistics.median(b / a for a, b in zip(alone, concurrent, strict=True))
        print(
            f"{name}: {statistics.median(alone):.2f} s alone, "
            f"{statistics.median(concurrent):.2f} s with {job_count} jobs at once; "
            f"median ratio {ratio:.2f}"
        )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m schur_profiling.contention", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--jobs", type=count, default=2, metavar="N", help="default: 2")
    parser.add_argument("--rounds", type=count, default=3, metavar="N", help="default: 3")
    options, arguments = parser.parse_known_args(argv)
    return run_command(lambda: compare_jobs(arguments, options.jobs, options.rounds))


if __name__ == "__main__":
    sys.exit(main())
