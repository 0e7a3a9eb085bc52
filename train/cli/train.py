"""Train a Schur Net on your own molecules, or on a benchmark."""

import argparse
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from train.config.options import add_result_options, add_setting_groups, path
from train.config.settings import DATA_VERSION
from train.config.settings_file import SETTINGS, read_settings
from train.errors import Stopped, UserError
from train.formatting import format_metric, format_spread
from train.signals import handle_signals

if TYPE_CHECKING:
    from train.engine.result import Result
    from train.experiment import Summary

_EXAMPLES = """\
examples:
  python -m train                             a first job, with no network
  python -m train my.csv --target logp        your own molecules; then see train.predict
  python -m train zinc --out runs/zinc        a benchmark; downloads it once
  python -m train --resume runs/zinc          resume after Ctrl-C or a crash
  python -m train hiv --seeds 0 1 2           mean and standard deviation of 3 runs
  python -m train mutag --preset paper-tu     the paper's 10-fold protocol
  torchrun --nproc-per-node 2 -m train zinc   on two devices

A model or training option that is not given comes from the preset."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with `argv`, or with `sys.argv`, and returns its exit status."""
    options = vars(_build_parser().parse_args(argv))
    return run_command(lambda: _run_training(**options))


def run_command(command: Callable[[], object]) -> int:
    """Runs `command` and returns its exit status. A user error is one line on standard error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("train").setLevel(logging.INFO if _is_main_process() else logging.WARNING)
    # Importing PyG emits this warning, and nothing here runs TorchScript.
    warnings.filterwarnings("ignore", "`torch.jit.script` is", FutureWarning)
    try:
        # The default handler does not unwind the stack, so it would leave temporary files.
        with handle_signals(lambda signum, _: sys.exit(128 + signum), signal.SIGTERM):
            command()
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        # torch's allocators raise plain RuntimeErrors.
        if not isinstance(error, MemoryError) and "allocate" not in str(error):
            raise
        print("error: Out of memory. Try a smaller --batch-size or --width.", file=sys.stderr)
        return 1
    except Stopped as stop:
        if _is_main_process():
            print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _is_main_process() -> bool:
    """Under torchrun, only rank 0 prints."""
    return os.environ.get("RANK", "0") == "0"


def _run_training(
    out: Path | None,
    overwrite: bool,
    config: Path | None = None,
    resume: Path | bool = False,
    **flags: Any,
) -> None:
    overrides = read_settings(config) if config else {}
    overrides |= {name: value for name, value in flags.items() if value is not None}
    if "seed" in flags and "seeds" not in flags:
        overrides.pop("seeds", None)
    if config and overrides.get("data_version", DATA_VERSION) < DATA_VERSION:
        logging.getLogger("train").warning(
            "%s repeats a run of data version 1, whose splits can separate duplicate molecules. "
            "For the current rules, add --data-version %d --norm-clamp 8.",
            *(config, DATA_VERSION),
        )
    if isinstance(resume, Path):
        if out and out.resolve() != resume.resolve():
            raise UserError(f"--resume continues in {resume}. Omit --out, or use --init-from.")
        if not (resume / SETTINGS).exists() and not any(resume.glob("*.safetensors")):
            raise UserError(f"{resume} contains no run to resume.")
        out = resume

    # Imported here, so that --help and invalid options do not wait for torch.
    from train.data import load
    from train.experiment import run

    outcome = run(lambda s: load(s.data, s.root, s), overrides, out, overwrite, bool(resume))
    if _is_main_process():
        print(f"Saved in {outcome.folder}", *_format_report(outcome), sep="\n")


def _format_report(outcome: "Result | Summary") -> Iterator[str]:
    from train.engine.result import Result
    from train.tasks.metrics import get_metric_label

    metric = get_metric_label(outcome.metric)
    if isinstance(outcome, Result):
        val, test, of_mean = map(format_metric, (outcome.val, outcome.test, outcome.test_of_mean))
        yield f"Best validation {metric} {val}, at epoch {outcome.best_epoch}"
        yield f"Test {metric} {test} (predicting the mean: {of_mean})"
        for name, score in outcome.targets.items() if len(outcome.targets) > 1 else ():
            yield f"  {name}: {get_metric_label(score['metric'])} {format_metric(score['test'])}"
        yield from _format_overlap([outcome], metric)
        return
    test, run_count = f"{metric} {format_spread(outcome.test, outcome.test_std)}", len(outcome.runs)
    if paper := outcome.paper_protocol:
        paper_folds_only = outcome.runs[0].settings.paper_folds_only
        unbiased = "At the last epoch" if paper_folds_only else "With a separate validation fold"
        caveat = f"optimistic: epoch {paper.epoch} was chosen on the test folds"
        yield f"The paper's protocol: {metric} {format_spread(paper.mean, paper.std)} ({caveat})"
        yield f"{unbiased}: test {test} ({run_count} folds)"
    else:
        yield f"Best validation {metric} {format_spread(outcome.val, outcome.val_std)}"
        yield f"Test {test} ({run_count} seeds)"
        yield from _format_overlap(outcome.runs, metric)


def _format_overlap(runs: Sequence["Result"], metric: str) -> Iterator[str]:
    """All `runs` have the same split."""
    if overlaps := [run.test_overlap for run in runs if run.test_overlap]:
        scores = [overlap["test_without"] for overlap in overlaps]
        mean = None if None in scores else sum(scores) / len(scores)
        excluded = f"{overlaps[0]['rows']:,} rows whose molecule is in training too"
        yield f"Test {metric} without the {excluded}: {format_metric(mean)}"


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m train",
        usage="%(prog)s [DATA] [options]",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument_group("the run").add_argument
    add_result_options(add)
    add(
        "--resume",
        nargs="?",
        const=True,
        type=path,
        metavar="DIR",
        help="resume the run in DIR; without DIR, the run in --out if there is one",
    )
    add("--config", type=path, metavar="FILE", help="settings in TOML; options override them")
    add_setting_groups(parser)
    return parser
