"""Time by nested span, from the events of a trace."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Event(NamedTuple):
    """A span, or another event if `name` is None. `device` is the time of its kernels."""

    name: str | None
    start: float
    end: float
    device: float = 0.0


@dataclass
class SpanTime:
    """The sums over all calls of the span at `path`. `own` excludes its child spans."""

    path: tuple[str, ...]
    calls: int = 0
    host: float = 0.0
    own: float = 0.0
    device: float = 0.0


def sum_span_times(events: Iterable[Event]) -> list[SpanTime]:
    """Returns each span before its children, in order of first appearance.

    Spans nest by time and not by thread, because a GPU's backward pass runs in a separate thread.
    """
    totals: dict[tuple[str, ...], SpanTime] = {}
    enclosing: list[tuple[float, SpanTime]] = []
    for event in sorted(events, key=lambda event: (event.start, -event.end)):
        while enclosing and enclosing[-1][0] <= event.start:
            enclosing.pop()
        if event.name is not None:
            duration = event.end - event.start
            path: tuple[str, ...] = (event.name,)
            if enclosing:
                parent = enclosing[-1][1]
                parent.own -= duration
                path = parent.path + path
            total = totals.setdefault(path, SpanTime(path))
            total.calls += 1
            total.host += duration
            total.own += duration
            enclosing.append((event.end, total))
        for _, total in enclosing:
            total.device += event.device
    rank = {path: index for index, path in enumerate(totals)}
    return sorted(
        totals.values(), key=lambda t: [rank[t.path[: n + 1]] for n in range(len(t.path))]
    )
