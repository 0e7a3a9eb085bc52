"""The tokens of `--templates`, and the templates that they name. Light to import, for `--help`."""

import re
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from train.errors import raise_user_error

if TYPE_CHECKING:
    from schur_triton import Template

MAX_SIZE = 100
TEMPLATE_SYNTAX = (
    "ring:SIZES, path:SIZES, star:SIZES, clique:SIZES, paper, shape:SMILES or smiles:SMILES"
)

# For each element's symbol, its categories in column 0 of `x`.
Elements = Mapping[str, Sequence[int]]

# The families that take sizes. Except for "ring", each is a constructor of `Template`.
_MIN_SIZES = {"ring": 3, "path": 1, "star": 1, "clique": 1}


def parse_sizes(text: str, minimum: int = 3) -> tuple[int, ...]:
    sizes: set[int] = set()
    for part in text.strip(", ").split(","):
        bounds = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        first, last = (int(bounds[1]), int(bounds[2] or bounds[1])) if bounds else (0, 0)
        if not minimum <= first <= last <= MAX_SIZE:
            limits = f"{minimum} to {MAX_SIZE}"
            raise ArgumentTypeError(
                f"{part!r} is not a size or a rising range from {limits}, as in 3-8,11"
            )
        sizes.update(range(first, last + 1))
    return tuple(sorted(sizes))


def parse_template_token(token: str) -> str:
    """The argparse type: checks what it can without torch, RDKit or the data."""
    kind, _, argument = token.partition(":")
    if kind in _MIN_SIZES:
        parse_sizes(argument, _MIN_SIZES[kind])
    elif token != "paper" and not (kind in ("shape", "smiles") and argument):
        raise ArgumentTypeError(f"{token!r} is not one of {TEMPLATE_SYNTAX}")
    return token


def parse_templates(tokens: Iterable[str], elements: Elements | None) -> tuple["Template", ...]:
    """Returns the templates that `tokens` name, in order and without duplicates.

    Args:
        elements: None if the data's categories are not known to be elements.
    """
    templates: list[Template] = []
    for token in tokens:
        with raise_user_error(f"Cannot use the template {token!r}: "):
            templates += _build_templates(parse_template_token(token), elements)
    return tuple(dict.fromkeys(templates))


def _build_templates(token: str, elements: Elements | None) -> Sequence["Template"]:
    from schur_triton import Template, paper_templates

    kind, _, argument = token.partition(":")
    if kind == "paper":
        return paper_templates()
    if kind in _MIN_SIZES:
        constructor = Template.cycle if kind == "ring" else getattr(Template, kind)
        return [constructor(size) for size in parse_sizes(argument, _MIN_SIZES[kind])]
    if kind == "shape":
        return [Template.from_smiles(argument)]
    if elements is None:
        raise ValueError(
            f"this data set's vertex categories name no elements; shape:{argument} takes any"
        )
    return [Template.from_smiles(argument, elements)]
