"""Train what a table of the paper needs, and print our metrics beside the paper's.

Run the same command again to resume. Tables share the runs that they have in common.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from schur_profiling.experiments.definitions import BUDGETS, read_titles
from train.cli.train import run_command
from train.config import options


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `schur-reproduce` with the arguments `argv`, and returns its exit status."""
    arguments = vars(_build_parser().parse_args(argv))

    def run_experiment() -> None:
        # Imported here, so that --help does not wait for torch.
        from schur_profiling.experiments.runs import reproduce

        reproduce(**arguments)

    return run_command(run_experiment)


def _build_parser() -> argparse.ArgumentParser:
    titles = read_titles()
    parser = argparse.ArgumentParser(
        "schur-reproduce",
        description=__doc__,
        epilog="experiments:\n" + "\n".join(f"  {name:10} {titles[name]}" for name in titles),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("name", type=str.lower, choices=titles, metavar="EXPERIMENT", help="see below")
    add("--budget", choices=BUDGETS, default="reduced", help="full: the paper's; default: reduced")
    add("--runs", type=options.count, default=3, metavar="N", help="seeds for each row; default: 3")
    add("--rows", default="", metavar="TEXT", help="only the rows whose label contains this")
    options.add_root_option(add)
    default = Path("runs", "reproduce")
    add("--out", type=options.path, default=default, metavar="DIR", help=f"default: {default}")
    add("--epochs", type=options.count, metavar="N", help="overrides the budget's")
    options.add_limit_option(add)
    options.add_hardware_options(add)
    return parser


if __name__ == "__main__":
    sys.exit(main())
