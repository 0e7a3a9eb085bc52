"""Graphs that colour refinement cannot distinguish: CSL, strongly regular families and BREC."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import networkx as nx

from train.data.raw_files import summarize_error
from train.errors import UserError

# Those of up to 29 vertices.
_FAMILIES = ("sr16622", "sr251256", "sr261034", "sr281264", "sr291467")


class Group(NamedTuple):
    """Graphs that are compared with one another, and count in the table's row `name`.

    With `classes`, the row counts classes instead of pairs.
    """

    name: str
    graphs: Sequence[nx.Graph]
    classes: Sequence[int] = ()

    @property
    def total(self) -> int:
        return len(set(self.classes)) or len(self.graphs) * (len(self.graphs) - 1) // 2


def read_groups(name: str, root: Path) -> list[Group]:
    readers = {"csl": _read_csl, "strongly-regular": _read_strongly_regular, "brec": _read_brec}
    return readers[name](root / "expressivity")


def _read_csl(directory: Path) -> list[Group]:
    with _open_lines(directory / "csl.csv") as lines:
        rows = list(csv.DictReader(lines))
        graphs, classes = [_parse_graph(r["graph6"]) for r in rows], [int(r["label"]) for r in rows]
    return [Group("CSL classes", graphs, classes)]


def _read_strongly_regular(directory: Path) -> list[Group]:
    groups = []
    for family in _FAMILIES:
        with _open_lines(directory / "strongly_regular" / f"{family}.g6") as lines:
            groups.append(Group(f"Strongly regular pairs, {family}", [*map(_parse_graph, lines)]))
    return groups


def _read_brec(directory: Path) -> list[Group]:
    groups = []
    with _open_lines(directory / "brec_pairs.csv") as lines:
        for row in csv.DictReader(lines):
            graphs = [_parse_graph(row["graph6_a"]), _parse_graph(row["graph6_b"])]
            groups.append(Group(f"BREC pairs, {row['category'].replace('_', ' ')}", graphs))
    return groups


def _parse_graph(graph6: str) -> nx.Graph:
    return nx.from_graph6_bytes(graph6.encode())


@contextmanager
def _open_lines(path: Path) -> Iterator[list[str]]:
    try:
        lines = path.read_text("ascii").split()
        if len(lines) < 2:
            raise ValueError("it has fewer than two lines")
        yield lines
    except (OSError, ValueError, LookupError, AttributeError, nx.NetworkXError) as error:
        problem = f"cannot be read: {summarize_error(error)}" if path.exists() else "is missing"
        raise UserError(f"{path} {problem}. docs/expressivity.md lists the files.") from error
