"""Loads a table of molecules and labels as a data set."""

import hashlib
import json
import logging
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import rdkit
import torch
from torch import Tensor

from schur_triton.io.cache import load_or_build
from train.config.settings import Settings, Task
from train.config.table_settings import check_table_options
from train.data.dataset import Dataset, Source
from train.data.splits import SPLIT_ALIASES, SPLITS, complete_split, shuffle_splits
from train.data.tables.label_checks import describe_distribution
from train.data.tables.labels import Labels, read_labels
from train.data.tables.table_file import Table, open_table
from train.distributed.process_pool import map_in_order
from train.errors import UserError
from train.featurizers.molecules import (
    MoleculeArrays,
    get_atom_types,
    get_bond_types,
    select_features,
)
from train.featurizers.ogb_import import import_ogb
from train.featurizers.structures import Identity, parse_structures, quote_text, split_into_chunks
from train.progress import create_progress_bar
from train.tasks.scoring import select_metric
from train.tasks.targets import Target

logger = logging.getLogger(__name__)

_MAX_LISTED_ERRORS = 20
# Labels whose mean is this many standard deviations from zero lose precision in float32.
_MAX_MEAN_IN_DEVIATIONS = 1000


def load_table(path: Path, settings: Settings) -> Dataset:
    """Reads, featurizes and splits the table at `path`, by the table options in `settings`."""
    check_table_options(settings)
    table = open_table(path, settings.smiles_column, settings.encoding)
    tasks = _resolve_tasks(table, settings)
    split_column = [table.column(settings.split_column)] if settings.split_column else []
    lines, structures, cells, errors = _read_columns(table, [*tasks, *split_column])
    split_ids = np.zeros(len(lines), np.int64)
    for row, split_name in enumerate(cells[-1] if split_column else ()):
        split_ids[row] = SPLIT_ALIASES.get(split_name.strip().casefold(), -1)
        if split_ids[row] < 0:
            errors.setdefault(row, f"the split is {quote_text(split_name)}, not train, val or test")
    arrays, groups, unparsed = _featurize_molecules(table, settings, len(lines))
    errors, labels = unparsed | errors, []
    if len(errors) < len(lines):
        for (column, task), texts in zip(tasks.items(), cells, strict=False):
            # A row of means or a repeated header must not affect task inference.
            texts = ["" if row in errors else text for row, text in enumerate(texts)]
            labels.append(_read_target(table, column, texts, task, settings))
    errors = dict(ChainMap(errors, *(column.errors for column in labels)))
    skipped = {lines[row]: errors[row] for row in sorted(errors)}
    _report_invalid_rows(path, skipped, len(lines), settings.skip_invalid, labels)

    y = np.stack([column.values for column in labels], 1)
    unlabelled = {row for row in np.isnan(y).all(1).nonzero()[0].tolist() if row not in errors}
    if unlabelled:
        logger.warning("%s: skipping %s rows that have no label", path, f"{len(unlabelled):,}")
    skipped |= {lines[row]: "the row has no label" for row in unlabelled}
    rows = np.flatnonzero(~np.isin(lines, list(skipped)))
    targets, y = [column.target for column in labels], y[rows]
    strata = _get_strata(targets, y, settings)
    split_ids = complete_split(split_ids[rows], groups[rows], strata, settings.split_seed)
    if not settings.folds:
        _check_splits(path, split_ids, strata, settings)
    row_lines, molecules = np.array(lines)[rows], [structures[row] for row in rows]
    for index, target in enumerate(targets):
        targets[index] = _fit_target(target, y[:, index], split_ids, row_lines, settings)
    y = y - [target.offset for target in targets]
    parsed = np.delete(np.arange(len(lines)), list(unparsed))
    dataset = Dataset(
        name=path.name,
        graphs=arrays.select(np.isin(parsed, rows)).graphs(torch.from_numpy(y)),
        splits=shuffle_splits(split_ids),
        vertex_types=get_atom_types(),
        edge_types=get_bond_types(),
        metric=select_metric(targets),
        targets=tuple(targets),
        source=Source(path, row_lines, molecules, dict(sorted(skipped.items()))),
        groups=torch.from_numpy(groups[rows]) if settings.data_version > 1 else None,
    )
    _warn_of_overlap(dataset)
    return dataset


def _read_target(
    table: Table, column: int, cells: Sequence[str], task: Task | None, settings: Settings
) -> Labels:
    name, is_logarithmic = table.columns[column], column in map(table.column, settings.log10)
    task = "regression" if is_logarithmic else task
    labels = read_labels(
        name, cells, task, settings.decimal, table.separator, settings.data_version
    )
    for marker, count in labels.missing_markers.items():
        logger.warning("%s: %r counts as a missing label, in %s rows", name, marker, f"{count:,}")
    if not is_logarithmic:
        return labels
    errors = {
        row: f"the column {name!r} holds {quote_text(cells[row].strip())}, which has no logarithm"
        for row in np.flatnonzero(labels.values <= 0).tolist()
    }
    return labels._replace(
        target=replace(labels.target, name=f"log10_{name}"),
        values=np.log10(np.where(labels.values > 0, labels.values, np.nan)),
        errors=labels.errors | errors,
    )


def _warn_of_overlap(dataset: Dataset) -> None:
    for split in SPLITS[1:]:
        if (overlap := dataset.find_overlap(split)).any():
            rows = f"{int(overlap.sum()):,} of {len(overlap):,} {split} rows"
            logger.warning("%s have their molecule, or a salt of it, in the training split.", rows)


def _resolve_tasks(table: Table, settings: Settings) -> dict[int, Task | None]:
    """Returns the requested task of each target column."""
    if not settings.target:
        names = ", ".join(map(quote_text, table.columns))
        raise UserError(f"--target is required. The columns of {table.path} are: {names}.")
    columns = [table.column(name) for name in settings.target]
    tasks: list[Task | None] = [*settings.task] if settings.task else [None]
    if len(set(columns)) < len(columns):
        raise UserError("--target names a column twice.")
    if not {*map(table.column, settings.log10)} <= {*columns}:
        raise UserError("--log10 names a column that --target does not.")
    if len(tasks) not in (1, len(columns)):
        raise UserError(f"--task takes one value, or one for each target, not {len(tasks)}.")
    return dict(zip(columns, tasks * len(columns), strict=False))


def _read_columns(
    table: Table, columns: Sequence[int]
) -> tuple[list[int], list[str], list[list[str]], dict[int, str]]:
    """Returns line numbers, SMILES or titles, the cells of `columns`, and errors by row index."""
    lines, structures, errors = [], [], {}
    cells: list[list[str]] = [[] for _ in columns]
    for row_index, row in enumerate(table.rows()):
        lines.append(row.line)
        structures.append(row.structure.strip() if table.notation == "smiles" else row.cells[0])
        for texts, column in zip(cells, columns, strict=True):
            texts.append(row.cells[column])
        if row.error:
            errors[row_index] = row.error
    if not lines:
        raise UserError(f"{table.path} holds no molecules.")
    if len(errors) == len(lines):
        raise UserError(f"{table.path}, line {lines[0]}: {errors[0]}. No row matches the header.")
    return lines, structures, cells, errors


def _featurize_molecules(
    table: Table, settings: Settings, row_count: int
) -> tuple[MoleculeArrays, np.ndarray, dict[int, str]]:
    """Returns the valid molecules' features, each row's group key, and errors by row index.

    A group key is a hash of the molecule or its scaffold. Rows with equal keys share a split.
    """
    identity: Identity = "scaffold" if settings.split == "scaffold" else "molecule"
    features = select_features("ogb-cip", settings.data_version)
    parse = partial(parse_structures, notation=table.notation, features=features, identity=identity)

    def build() -> dict[str, Tensor]:
        chunks = []
        groups: list[int] = []
        errors: dict[int, str] = {}
        structures = (row.structure for row in table.rows())
        with create_progress_bar(None, "reading", "molecule", total=row_count) as bar:
            for parsed in map_in_order(parse, split_into_chunks(structures)):
                errors |= {i: error for i, error in enumerate(parsed.errors, len(groups)) if error}
                digests = (hashlib.sha256(text.encode()).digest() for text in parsed.identities)
                groups += (int.from_bytes(digest[:7]) for digest in digests)
                chunks.append(parsed.arrays)
                bar.update(len(parsed.errors))
        arrays = MoleculeArrays(*map(np.concatenate, zip(*chunks, strict=True)))._asdict()
        arrays["groups"] = np.array(groups)
        arrays["errors"] = np.frombuffer(bytearray(json.dumps([*errors.items()]), "utf8"), np.uint8)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    options = table.path.suffixes, settings.smiles_column, settings.encoding, identity, features
    key = table.path, repr(options), rdkit.__version__, import_ogb().__version__
    cached = {name: value.numpy() for name, value in load_or_build("table-v3", key, build).items()}
    groups, errors = cached.pop("groups"), dict(json.loads(cached.pop("errors").tobytes()))
    return MoleculeArrays(**cached), groups, errors


def _report_invalid_rows(
    path: Path, errors: dict[int, str], row_count: int, skip: bool, labels: Sequence[Labels]
) -> None:
    if not errors:
        return
    entries = [
        f"\n  line {line}: {error}" for line, error in list(errors.items())[:_MAX_LISTED_ERRORS]
    ]
    if len(errors) > _MAX_LISTED_ERRORS:
        entries.append(f"\n  and {len(errors) - _MAX_LISTED_ERRORS:,} more")
    report = f"{path}: {len(errors):,} of {row_count:,} rows cannot be used:{''.join(entries)}\n"
    for column in (column for column in labels if column.bound_count):
        report += (
            f"{column.bound_count:,} of them hold a bound in {column.target.name!r}. Skipping them "
            "loses the most extreme molecules, in training and in the test score. To keep them, "
            "write each limit as a bare number, or make the column two classes.\n"
        )
    if len(errors) == row_count:
        raise UserError(f"{report}Check --smiles-column and --target.")
    if not skip:
        raise UserError(f"{report}Correct them, or add --skip-invalid to skip them.")
    logger.warning("%sThey are skipped, and listed in the run directory's skipped.csv.", report)


def _get_strata(targets: Sequence[Target], y: np.ndarray, settings: Settings) -> np.ndarray:
    """A random split is stratified by the first classification target."""
    indices = [i for i, target in enumerate(targets) if target.task != "regression"]
    if settings.split == "scaffold" or not indices:
        return np.zeros(len(y))
    return np.nan_to_num(y[:, indices[0]], nan=-1)


def _check_splits(
    path: Path, split_ids: np.ndarray, strata: np.ndarray, settings: Settings
) -> None:
    sizes = np.bincount(split_ids, minlength=len(SPLITS))
    summary = ", ".join(f"{size:,} {split}" for split, size in zip(SPLITS, sizes, strict=True))
    if not sizes.all():
        distinct = "scaffolds" if settings.split == "scaffold" else "molecules"
        if (classes := len(np.unique(strata))) > 1:
            distinct += f" in each of the target's {classes} classes"
        raise UserError(f"{path} has too few distinct {distinct} to fill each split: {summary}.")
    logger.info("%s: %s", path.name, summary)


def _fit_target(
    target: Target, labels: np.ndarray, split_ids: np.ndarray, lines: np.ndarray, settings: Settings
) -> Target:
    """Fits a regression's mean, scale and offset, and logs the column's task and statistics."""
    mask = ~np.isnan(labels)
    train = labels[mask & (split_ids == 0)]
    if len(distinct := np.unique(train)) < 2:
        raise UserError(
            f"The training split has {len(distinct)} distinct labels in {target.name!r}, "
            "too few to learn from."
        )
    if target.task == "regression":
        target = replace(target, mean=float(train.mean()), scale=float(train.std()))
        details = f"mean {target.mean:.4g}, deviation {target.scale:.4g}"
        if settings.data_version > 1 and abs(target.mean) > _MAX_MEAN_IN_DEVIATIONS * target.scale:
            target = replace(target, mean=0.0, offset=target.mean)
        if warning := describe_distribution(target.name, labels, lines):
            logger.warning("%s", warning)
        if len(distinct) <= 10 and (distinct == distinct.round()).all():
            details += f"; if its {len(distinct)} values are classes, add --task"
    else:
        counts = np.bincount(train.astype(int), minlength=len(target.classes))
        details = ", ".join(
            f"{count:,} {name!r}" for name, count in zip(target.classes, counts, strict=True)
        )
        details += f"; predicting {target.classes[1]!r}" * (target.task == "binary")
    logger.info("%s: %s (%s)", target.name, target.task, details)
    held_out = np.unique(labels[mask & (split_ids == 1)])
    if len(held_out) < (1 if target.task == "regression" else 2):
        problem = "only one class" if len(held_out) else "no label"
        logger.warning("The validation split has %s of %r.", problem, target.name)
    return target
