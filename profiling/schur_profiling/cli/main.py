"""Profile Schur Nets. Most commands write a table, a JSON record and a plot."""

import argparse
import importlib
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from schur_profiling.harness import choices
from train.cli.train import run_command
from train.config import options
from train.config.options import Add, count, positive
from train.config.templates import TEMPLATE_SYNTAX, parse_template_token


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `schur-profile` with the arguments `argv`, and returns its exit status."""
    arguments = vars(_build_parser().parse_args(argv))
    logging.getLogger("schur_profiling").setLevel(logging.INFO)
    return run_command(lambda: _run_benchmark(**arguments))


def _run_benchmark(command: str, module: str, has_job: bool = False, **arguments: Any) -> None:
    # The imports are deferred, so that --help and invalid options do not wait for torch.
    writer = None
    if "out" in arguments:
        from schur_profiling.harness.report import ReportWriter

        writer = ReportWriter(command, arguments.pop("out"), arguments.pop("overwrite"))
    if has_job:  # Before the benchmark's module, which may import Triton.
        from schur_profiling.harness.job import Job

        arguments["job"] = Job(arguments)
    benchmark = importlib.import_module(f"schur_profiling.benchmarks.{module}")
    report = benchmark.run_benchmark(**arguments)
    if writer:
        writer.write(report)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("schur-profile", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        """`module` is in `benchmarks`, and its `run_benchmark` takes the command's options."""
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        command.set_defaults(module=module)
        return command

    command = add_command("epoch", "epoch", "Time training against the baselines.")
    add = _add_job_options(command, trains=True)
    note = "; a CPU's default omits the captured and compiled ones"
    _add_names(add, "--contenders", choices.IMPLEMENTATIONS, note)
    add("--optimizer", choices=("adam", "muon"), help="of ours; baselines use adam, the default")
    _add_count(add, "--rounds", "timed rounds; default: 3 on a CPU, else 15")
    _add_count(add, "--steps", "steps in a round; default: an epoch's")
    _add_count(add, "--turn", "steps per implementation's turn; default: 2 on a CPU, else a round")

    summary = "Time each op against eager and compiled torch."
    add = _add_job_options(add_command("kernels", "kernel_speed", summary))
    _add_names(add, "--ops", [*choices.OPS, *choices.LAYERS], "; default: the first six")
    add(
        "--templates",
        dest="template_names",  # `templates` is a setting of the model.
        nargs="+",
        type=_parse_template_name,
        metavar="NAME",
        help="rings (3 to 8), cycle-N, path-N, star-N or branched-N",
    )
    _add_count(add, "--widths", "channels", nargs="+")
    _add_count(add, "--instances", "rounded down to whole graphs", nargs="+")
    add("--seconds", type=positive, help="time for each case and side; default: 0.3")
    add("--compiled", action=argparse.BooleanOptionalAction, help="torch.compile; default on a GPU")

    summary = "Time each layer against eager torch, also behind PyG."
    add = _add_job_options(add_command("layers", "layer_speed", summary))
    _add_names(add, "--layers", choices.LAYERS)
    _add_names(add, "--paths", choices.PATHS, "; ops: indices ready; pyg: from a list of Data")
    add("--template", dest="template_name", type=_parse_template_name, help="as for kernels")
    _add_count(add, "--molecules", "in a batch", nargs="+")
    _add_count(add, "--widths", "channels", nargs="+")
    add("--seconds", type=positive, help="time for each case and side; default: 0.3")

    command = add_command("trace", "trace", "Show where the time of a training step goes.")
    add = _add_job_options(command, trains=True)
    _add_count(add, "--steps", "steps to trace; default: 5")
    add("--replay", action="store_true", help="keep padding and CUDA graphs, which hide the ops")
    add("--nvtx-only", action="store_true", help="disable torch.profiler, as nsys requires")

    command = add_command("tune", "tune", "Find and store the fastest kernel tiles for this GPU.")
    _add_job_options(command, trains=True)

    command = add_command("features", "feature_speed", "Time every interface on unusual inputs.")
    add = _add_job_options(command, takes_data=False)
    _add_names(add, "--inputs", choices.INPUTS)
    add("--scale", type=options.fraction, metavar="X", help="shrinks the inputs; default: 1")
    add("--seconds", type=positive, help="time for each case and side; default: 0.2")

    summary = "Count the graphs that untrained models distinguish."
    add = add_command("expressivity", "expressivity", summary).add_argument
    add("--root", type=options.path, required=True, metavar="DIR", help="holds expressivity/")
    options.add_result_options(add)
    _add_names(add, "--sets", choices.GRAPH_SETS, "; default: all")
    summary = f"{TEMPLATE_SYNTAX}; default: ring:3-8"
    add("--templates", nargs="+", type=parse_template_token, metavar="SPEC", help=summary)
    _add_count(add, "--width", "default: 8")
    _add_count(add, "--depth", "default: 2")
    add("--seed", type=int, metavar="N", help="of the weights and relabellings; default: 0")
    summary = "of one template in one graph, or its pair or family is skipped; default: 5000"
    _add_count(add, "--max-instances", summary)

    summary = "Time the matching of rings and of the paper's 16 templates against networkx."
    add = add_command("matching", "matching_speed", summary).add_argument
    options.add_data_options(add)
    _add_count(add, "--repeats", "timed runs of each; default: 3")
    _add_count(add, "--sample", "graphs for VF2; default: 100")

    summary = "Time prediction against RDKit's parsing and the forward passes alone."
    add = add_command("prediction", "prediction_speed", summary).add_argument
    add("run", type=Path, metavar="RUN", help="a run directory")
    add("file", type=Path, metavar="FILE", help="a table of SMILES")

    summary = "Train on a data set repeated to many graphs, and print the memory at each epoch."
    add = add_command("memory", "memory", summary).add_argument
    options.add_data_options(add)
    options.add_limit_option(add)
    _add_count(add, "--graphs", "to train on; default: 250,000")
    _add_count(add, "--epochs", "default: 2")
    _add_count(add, "--depth", "default: 4")
    return parser


def _add_job_options(
    command: argparse.ArgumentParser, trains: bool = False, takes_data: bool = True
) -> Add:
    """Adds the options that `Job` reads. Returns `add_argument` of the measurement group."""
    command.set_defaults(has_job=True)
    add = command.add_argument_group("data and results").add_argument
    (options.add_data_options if takes_data else options.add_root_option)(add)
    options.add_result_options(add)
    if trains:
        options.add_limit_option(add)
        add = command.add_argument_group("model (default: the paper preset)").add_argument
        options.add_model_options(add)
        options.add_batch_options(add)
        command.set_defaults(preset="paper")
    options.add_hardware_options(command.add_argument_group("hardware").add_argument)
    return command.add_argument_group("measurement").add_argument


def _add_count(add: Add, flag: str, summary: str, nargs: str | None = None) -> None:
    add(flag, nargs=nargs, type=count, metavar="N", help=summary)


def _add_names(add: Add, flag: str, names: Collection[str], note: str = "") -> None:
    add(flag, nargs="+", choices=names, metavar="NAME", help=f"of {', '.join(names)}{note}")


def _parse_template_name(text: str) -> str:
    if not choices.TEMPLATE_NAME.fullmatch(text):
        expected = "rings, or cycle-N, path-N, star-N or branched-N with N from 3 to 99"
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")
    return text
