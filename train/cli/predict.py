"""Predict for a file of molecules with a trained run, or with several as an ensemble."""

import argparse
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, tee
from pathlib import Path

from train.artifacts.table_writer import SEPARATORS, write_table
from train.cli.train import run_command
from train.config.options import add_file_options, count, path
from train.errors import UserError

logger = logging.getLogger("train.predict")


def predict_file(
    runs: Path | Sequence[Path],
    file: Path,
    out: Path,
    *,
    smiles_column: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    embeddings: bool = False,
    device: str = "auto",
    workers: int | None = None,
) -> None:
    """Streams the rows of `file` into `out`, each with its predictions, and prints a summary.

    Args:
        runs: A run directory, or a sequence of them for an ensemble.
        file: A CSV, TSV, xlsx, SDF or .smi file of molecules.
        out: The .csv or .tsv file to write.
        smiles_column: By default the column that training read, or else "smiles".
        encoding: The text encoding of `file`; by default UTF-8.
        overwrite: Whether `out` may exist.
        embeddings: Whether to add each molecule's readout vector.
        device: "auto", "cpu", "cuda", "cuda:1" and so on.
        workers: The number of processes. By default one for each core if there are many molecules.

    Raises:
        UserError: If a run or `file` cannot be read, `out` is invalid, or no row can be predicted.
    """
    _check_output(file, out, overwrite)
    # Imported here, so that --help and invalid options do not wait for torch.
    from train.artifacts.prediction_columns import format_cells
    from train.data.tables.table_file import SmilesColumnError, open_table
    from train.inference.ensemble import Ensemble
    from train.progress import create_progress_bar

    ensemble = Ensemble(runs, device, embeddings)
    try:
        # The column that training read takes precedence over the default names.
        table = open_table(file, smiles_column or ensemble.smiles_column, encoding)
    except SmilesColumnError:
        if smiles_column or not ensemble.smiles_column:
            raise
        table = open_table(file, None, encoding)
    counts: Counter[str] = Counter()

    def generate_rows() -> Iterator[Sequence[str]]:
        yield _build_header(table.columns, ensemble.columns)
        rows, lookahead = tee(table.rows())
        chunks = ensemble.predict((row.structure for row in lookahead), table.notation, workers)
        added = (zip(*map(format_cells, chunk.values()), strict=True) for chunk in chunks)
        pairs, first_error = zip(chain.from_iterable(added), rows, strict=True), ""
        for (*cells, warning, error), row in create_progress_bar(pairs, "predicting", "molecule"):
            counts.update(rows=1, predicted=not error, warnings=bool(warning))
            first_error = first_error or (error and f"line {row.line}: {row.error or error}")
            yield [*row.cells, *cells, warning, row.error or error]
        if not counts["predicted"] and out.exists():
            raise UserError(
                f"0 of {counts['rows']:,} rows predicted ({first_error or 'there is none'}), so "
                f"{out} is unchanged."
            )

    write_table(out, generate_rows())
    summary = f"{counts['predicted']:,} of {counts['rows']:,} rows predicted in {out}"
    if counts["predicted"] < counts["rows"]:
        summary += "; its last column says why the others were not"
    if not counts["predicted"]:
        raise UserError(f"{summary}.")
    print(summary)
    if warning_count := counts["warnings"]:
        print(f"{warning_count:,} are unlike the training data; the column 'warning' says how")
    for target in ensemble.targets:
        if target.task == "binary" and target.classes != ("0", "1"):
            print(f"{target.name}_pred is the probability of {target.classes[1]!r}")


def _check_output(file: Path, out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in SEPARATORS or out.is_dir():
        raise UserError(f"-o must name a {' or '.join(SEPARATORS)} file, not {out}.")
    if not out.parent.is_dir():
        raise UserError(f"The directory {out.parent} does not exist.")
    if out.exists() and file.exists() and out.samefile(file):
        raise UserError(f"{out} is the input. Choose another -o.")
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists. Choose another -o, or add --overwrite.")


def _build_header(input_columns: Sequence[str], added_columns: Sequence[str]) -> list[str]:
    """The added columns keep their names, so that no script reads an old prediction for a new."""
    header = [*input_columns, *added_columns]
    for index, name in enumerate(input_columns):
        if name in added_columns:
            while header[index] in header[:index] + header[index + 1 :]:
                header[index] += "_input"
            logger.warning("The input's column %r is written as %r.", name, header[index])
    return header


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `python -m train.predict`.

    Args:
        argv: The arguments; by default `sys.argv[1:]`.

    Returns:
        The exit status.

    Raises:
        SystemExit: For `--help` or an invalid option.
    """
    parser = argparse.ArgumentParser("python -m train.predict", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=path, metavar="RUN", help="a folder that python -m train wrote")
    add("file", type=path, metavar="FILE", help="CSV, TSV, xlsx, SDF or .smi, gzipped or not")
    add("-o", "--out", type=path, required=True, help="a .csv or .tsv: each row with predictions")
    add("--overwrite", action="store_true", help="replace the file that -o names")
    add("--embeddings", action="store_true", help="add each molecule's learnt vector")
    add_file_options(add)
    add("--device", default="auto", help="cpu, cuda and so on; default: a GPU if there is one")
    add("--workers", type=count, metavar="N", help="processes; default: one for each core")
    options = vars(parser.parse_args(argv))
    return run_command(lambda: predict_file(**options))
