"""Detects placeholders, typos and outliers in a target column."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from train.config.settings import Task
from train.errors import UserError

_MISSING_MARKER = re.compile(
    r"n[./]?[adt]\.?|<na>|none|missing|untested|not[ _](available|determined|measured|tested)"
    r"|-{1,3}|[.?\N{EN DASH}\N{EM DASH}]"
)
# Beside these labels, "none" may be the lowest grade.
_GRADE = re.compile(
    r"(very )?(low|weak|mild|slight|minor|partial|medium|moderate|high|strong|severe|major|full)"
)
_SENTINEL = re.compile(r"-?9{2,}(\.9+)?")

# A label is rare up to this fraction of the column.
_RARE_FRACTION = 0.02
# A rare label is at least this many times rarer than the most frequent one.
_RARE_RATIO = 10
# An outlier lies this many times the other labels' range beyond them.
_OUTLIER_RANGES = 5
# Of the largest label to the smallest.
_WIDE_RATIO = 1000


def find_missing_markers(name: str, counts: Counter[str], task: Task | None) -> list[str]:
    """Returns the texts that mean a missing label here. "none" and "-" can also be classes."""
    markers = [text for text in counts if _MISSING_MARKER.fullmatch(text)]
    others = counts.keys() - set(markers)
    if task == "regression" or not others:
        return markers
    if any(set(text) == {"+"} for text in others):
        markers = [text for text in markers if set(text) != {"-"}]
    are_alphabetic = all(text[0].isalpha() for text in others)
    if "none" in markers and are_alphabetic and _is_none_a_class(name, sorted(others), task):
        markers.remove("none")
    return markers


def _is_none_a_class(name: str, others: Sequence[str], task: Task | None) -> bool:
    if len(others) == 1 or task is not None:
        return len(others) == 1 or task == "multiclass"
    are_grades = all(map(_GRADE.fullmatch, others))
    if are_grades and len(others) == 2:
        raise UserError(
            f"In the column {name!r}, 'none' beside {others[0]!r} and {others[1]!r} could be a "
            "class (add --task multiclass) or a missing label (add --task binary)."
        )
    return are_grades


def find_rare_labels(counts: Counter[str]) -> set[str]:
    """Returns the labels that are more likely typos than classes."""
    if len(counts) < 3:
        return set()
    (_, first_count), (_, second_count), *rest = counts.most_common()
    candidates = {
        label: count
        for label, count in rest
        if count < second_count and _RARE_RATIO * count <= first_count
    }
    classes = [label for label in counts if label not in candidates]
    limit = max(1, _RARE_FRACTION * counts.total()) if len(classes) == 2 else 1
    return {
        label
        for label, count in candidates.items()
        if count <= limit
        or (label.isalpha() and difflib.get_close_matches(label, classes, 1, 0.85))
    }


def find_sentinels(counts: Counter[float], task: Task | None) -> dict[float, str]:
    """Returns the reason for each number that is a code for a missing label, or a typo."""
    nines = {value for value in counts if _SENTINEL.fullmatch(f"{value:.15g}")}
    others = counts.keys() - nines
    reasons = {}
    if len(others) > 1:
        low, high = min(others), max(others)
        reason = (
            f"which looks like a code for a missing label, since the others lie from {low:g} to "
            f"{high:g}; leave the cell empty"
        )
        reasons = {value: reason for value in nines if _is_outlier(value, low, high)}
    if task != "regression":
        remaining = Counter({value: counts[value] for value in counts.keys() - reasons.keys()})
        frequent = dict(remaining.most_common(2))
        rare_count = remaining.total() - sum(frequent.values())
        is_rare = rare_count <= max(1, _RARE_FRACTION * remaining.total())
        is_dominated = _RARE_RATIO * rare_count <= max(frequent.values(), default=0)
        if is_rare and is_dominated and (task == "binary" or frequent.keys() == {0, 1}):
            reason = (
                f"where nearly all labels are {' or '.join(f'{v:g}' for v in sorted(frequent))}; "
                "if it is intended, add --task regression or --task multiclass"
            )
            reasons |= dict.fromkeys(remaining.keys() - frequent.keys(), reason)
    return reasons


def describe_distribution(name: str, labels: np.ndarray, lines: np.ndarray) -> str | None:
    """Returns a warning if a few of a regression's labels would decide its loss."""
    mask = ~np.isnan(labels)
    labels, lines = labels[mask], lines[mask]
    positive = labels[labels > 0]
    is_skewed = len(positive) and labels.min() >= 0 and positive.mean() > 5 * np.median(positive)
    if is_skewed and positive.max() > _WIDE_RATIO * positive.min():
        return (
            f"The labels of {name!r} run from {positive.min():.3g} to {positive.max():.3g}, so the "
            "largest decide the loss and predictions can be negative. To learn their logarithm, "
            f"add --log10 {name!r}."
        )
    low = np.quantile(labels, _RARE_FRACTION, method="higher")
    high = np.quantile(labels, 1 - _RARE_FRACTION, method="lower")
    outliers = np.flatnonzero(_is_outlier(labels, low, high))
    if low == high or not len(outliers):
        return None
    examples = ", ".join(f"{labels[row]:g} in line {lines[row]}" for row in outliers[:5])
    return (
        f"Nearly all labels of {name!r} lie from {low:g} to {high:g}, but {len(outliers):,} far "
        f"outside, and will dominate the loss: {examples}."
    )


def _is_outlier(value: float | np.ndarray, low: float, high: float) -> bool | np.ndarray:
    margin = _OUTLIER_RANGES * (high - low)
    return (value < low - margin) | (value > high + margin)
