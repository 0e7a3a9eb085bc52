"""A target column's cells as labels, with its task."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from train.config.settings import DATA_VERSION, Task
from train.data.tables.label_checks import find_missing_markers, find_rare_labels, find_sentinels
from train.errors import UserError
from train.featurizers.structures import quote_text
from train.tasks.targets import Target

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null"})
MAX_CLASSES = 100
# Labels are stored as float32.
MAX_LABEL = 1e30

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.ASCII)
_BOUND = re.compile(rf"([<>]=?|[≤≥]) *{_NUMBER.pattern}", re.ASCII)
_SPREADSHEET_ERROR = re.compile(r"#[\w/]+[!?]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_POSITIVE = re.compile(r"active|high|hit|good|pass|.*\+")
_NEGATION = r"(non|not|no|in|im|un)[ _-]?"


class Labels(NamedTuple):
    """A column's labels.

    Attributes:
        values: NaN for a missing or invalid cell.
        errors: the reason for each invalid row.
        missing_markers: how often each of the uncommon markers for a missing label occurs.
        bound_count: the number of invalid cells that contain a censored value, such as `<0.1`.
    """

    target: Target
    values: np.ndarray
    errors: dict[int, str]
    missing_markers: dict[str, int]
    bound_count: int


class _ParsedColumn(NamedTuple):
    """A column's task and classes. `values` and `errors` are keyed by normalised text."""

    task: Task
    classes: list[str]
    values: dict[str, float]
    errors: dict[str, str]


def read_labels(
    name: str,
    cells: Sequence[str],
    task: Task | None,
    decimal: str | None,
    separator: str,
    data_version: int = DATA_VERSION,
) -> Labels:
    """Parses a column. `task=None` infers: binary for 0/1, regression for numbers, else classes."""
    texts = [cell.strip().casefold().replace("\N{MINUS SIGN}", "-") for cell in cells]
    originals = {text: cell.strip() for text, cell in zip(texts[::-1], cells[::-1], strict=True)}
    counts = Counter(text for text in texts if text not in MISSING)
    is_strict = data_version > 1
    markers = find_missing_markers(name, counts, task) if is_strict else []
    marker_counts = {originals[text]: counts.pop(text) for text in markers}
    if not counts:
        raise UserError(f"The column {name!r} holds no label.")
    numeric = {text: count for text, count in counts.items() if _NUMBER.fullmatch(text)}
    if _is_numeric(counts, numeric, task, is_strict):
        mark = decimal or _infer_decimal_mark(name, numeric, separator)
        parsed = _parse_numbers(counts, mark, task, is_strict)
    else:
        parsed = _parse_classes(name, counts, originals, task, is_strict)
    _check_classes(name, parsed.task, parsed.classes)
    errors = {
        row: f"the column {name!r} holds {quote_text(cells[row].strip())}, {parsed.errors[text]}"
        for row, text in enumerate(texts)
        if text in parsed.errors
    }
    return Labels(
        Target(name, parsed.task, tuple(parsed.classes)),
        np.array([parsed.values.get(text, math.nan) for text in texts], np.float64),
        errors,
        marker_counts,
        sum(counts[text] for text in parsed.errors if _BOUND.fullmatch(text)),
    )


def _is_numeric(
    counts: Counter[str], numeric: dict[str, int], task: Task | None, is_strict: bool
) -> bool:
    # Classes such as 1, 2A and 2B are text, but only with an explicit multiclass `task`.
    if task in ("regression", "multiclass"):
        return task == "regression" or len(numeric) == len(counts)
    if not (numeric and is_strict):
        return bool(numeric)
    # The majority decides, so that one malformed cell is reported, not all the others.
    with_digits = sum(count for text, count in counts.items() if re.match(r"\W*\d", text))
    return 2 * with_digits >= counts.total()


def _parse_numbers(
    counts: Counter[str], mark: str, task: Task | None, is_strict: bool
) -> _ParsedColumn:
    values, errors = {}, {}
    for text in counts:
        if not _NUMBER.fullmatch(text):
            errors[text] = "which is not a number"
        elif abs(value := float(text.replace(",", "."))) > MAX_LABEL:
            errors[text] = f"whose magnitude exceeds {MAX_LABEL:g}"
        elif ("," if mark == "." else ".") in text:
            errors[text] = "whose decimal mark is not the column's"
        else:
            values[text] = value
    if is_strict and task != "multiclass":
        by_value: Counter[float] = Counter()
        for text, value in values.items():
            by_value[value] += counts[text]
        rejected = find_sentinels(by_value, task)
        errors |= {text: rejected[value] for text, value in values.items() if value in rejected}
        values = {text: value for text, value in values.items() if value not in rejected}
    task = task or ("binary" if set(values.values()) <= {0, 1} else "regression")
    if task == "regression":
        return _ParsedColumn(task, [], values, errors)
    levels = sorted(set(values.values()))
    levels = [0, 1] if task == "binary" and set(levels) <= {0, 1} else levels
    index_of = {level: index for index, level in enumerate(levels)}
    values = {text: index_of[value] for text, value in values.items()}
    return _ParsedColumn(task, [f"{level:.15g}" for level in levels], values, errors)


def _parse_classes(
    name: str, counts: Counter[str], originals: dict[str, str], task: Task | None, is_strict: bool
) -> _ParsedColumn:
    if task is None and len(counts) > 2 and all(re.match(r"\W*\d", text) for text in counts):
        raise UserError(
            f"The column {name!r} holds text such as {quote_text(originals[next(iter(counts))])}. "
            "Remove units and inequality signs from the numbers, or add --task multiclass."
        )
    formula_errors = {text for text in counts if is_strict and _SPREADSHEET_ERROR.fullmatch(text)}
    counts = Counter({text: count for text, count in counts.items() if text not in formula_errors})
    rare_labels = find_rare_labels(counts) if is_strict and task != "multiclass" else set()
    names = counts.keys() - rare_labels
    ordered = sorted(names, key=lambda label: (_is_positive(label, names), label))
    classes = [originals[label] for label in ordered]
    reason = (
        f"which is rare beside {', '.join(map(quote_text, classes[:4]))}; if it is a class, add "
        "--task multiclass"
    )
    return _ParsedColumn(
        task or ("binary" if len(names) == 2 else "multiclass"),
        classes,
        {label: index for index, label in enumerate(ordered)},
        dict.fromkeys(rare_labels, reason)
        | dict.fromkeys(formula_errors, "which is a spreadsheet's error"),
    )


def _is_positive(label: str, names: Collection[str]) -> bool:
    """Whether `label` is the positive class of two. Otherwise the alphabetically last one is."""
    if len(names) != 2:
        return False
    is_negated = any(re.fullmatch(_NEGATION + re.escape(label), other) for other in names)
    return is_negated or bool(_POSITIVE.fullmatch(label))


def _infer_decimal_mark(name: str, counts: dict[str, int], separator: str) -> str:
    """Returns the most frequent decimal mark. Raises if it could be a thousands separator."""
    marked = {mark: [text for text in counts if mark in text] for mark in ".,"}
    mark = max(marked, key=lambda mark: sum(counts[text] for text in marked[mark]))
    default_mark = "," if separator == ";" else "."
    if mark != default_mark and marked[mark] and all(map(_THOUSANDS.fullmatch, marked[mark])):
        raise UserError(
            f"In the column {name!r}, {marked[mark][0]!r} could be a decimal or thousands. If it "
            f"is a decimal, add --decimal {mark} to the command; if not, save it with no {mark!r}."
        )
    return mark


def _check_classes(name: str, task: Task, classes: Sequence[str]) -> None:
    maximum = 2 if task == "binary" else MAX_CLASSES
    if task != "regression" and not 2 <= len(classes) <= maximum:
        raise UserError(
            f"The column {name!r} has {len(classes):,} distinct labels, such as "
            f"{', '.join(map(quote_text, classes[:4]))}. A {task} task takes "
            f"{'2' if maximum == 2 else f'2 to {maximum}'}."
        )
