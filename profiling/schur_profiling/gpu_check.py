"""Checks the project on a real GPU: tests, epochs against the baselines, and op timings.

Run it from the checkout, where the tests are.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from schur_profiling.gpu.plan import PARTS, Plan
from schur_profiling.gpu.record import Record
from schur_profiling.harness import machine
from schur_profiling.harness.scheduler import Scheduler
from train.config.options import add_root_option, count, positive
from train.runtime.environment import RuntimeEnvironment

TESTS = ["tests/kernels", "tests/schur_triton", "tests/train/engine/test_trainer.py"]


def _interrupt_once(*_: object) -> None:
    """`timeout` sends SIGTERM twice, and the second must not interrupt the workers' shutdown."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    start_time = time.monotonic()
    parser = argparse.ArgumentParser("python -m schur_profiling.gpu_check", description=__doc__)
    add = parser.add_argument
    add("data", nargs="?", choices=["zinc"], help="the presets are timed on ZINC")
    add_root_option(add)
    add("--record", type=Path, default=Path("gpu-check.json"))
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--precisions", nargs="+", choices=("tf32", "bf16", "fp32"), help="default: tf32 bf16")
    add("--timeout", type=positive, default=470, metavar="SECONDS", help="default: 470")
    add("--workers", type=count, default=os.cpu_count() or 1, help="default: one for each core")
    add("--tests", nargs="+", default=TESTS, metavar="PATH")
    add("--rehearse", action="store_true", help="run a small version of the check on the CPU")
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    if "tests" in args.parts and not all(Path(path.split("::")[0]).exists() for path in args.tests):
        parser.error(f"cannot find {' and '.join(args.tests)}; run this from the checkout")

    precisions = args.precisions or (["fp32"] if args.rehearse else ["tf32", "bf16"])
    plan = Plan(args.root, args.parts, precisions, args.tests, args.workers, args.rehearse)
    device = torch.device("cpu" if args.rehearse else "cuda")
    description = machine.describe(RuntimeEnvironment(device, "auto", "auto"))
    header = {key: description[key] for key in ("device", "date", "versions")} | {
        "rehearsal": args.rehearse,
        "golden_data": Path(os.environ.get("SCHUR_SHARED", ""), "golden").is_dir(),
    }
    record = Record(args.record, header, plan)
    # Workers run in separate process groups, so only an exception here stops them.
    previous_handler = signal.signal(signal.SIGTERM, _interrupt_once)
    try:
        with tempfile.TemporaryDirectory() as log_directory:
            scheduler = Scheduler(args.workers, Path(log_directory), record.update_task)
            scheduler.run_tasks(plan.tasks, args.timeout - (time.monotonic() - start_time))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    record.print_summary()
    return int(not record.passed)


if __name__ == "__main__":
    sys.exit(main())
