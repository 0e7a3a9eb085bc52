"""The applicability domain of a model, and a warning for each molecule outside it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from schur_kernels.indexing.ragged import get_segment_ids
from schur_triton import MatchedGraphs, Template
from train.featurizers.molecules import STEREO_COLUMN, Features, describe_category

# A size is an outlier if it exceeds the training molecules' 99th percentile by this factor and
# margin, or is below half of their 1st.
_SIZE_FACTOR, _SIZE_MARGIN = 1.5, 2

_SIZES: dict[str, Callable[[MatchedGraphs], Tensor]] = {
    "heavy atoms": lambda matched: matched.graphs.vertex_ptr.diff(),
    # The cycle rank, minus one for each fragment past the first.
    "rings": lambda m: (m.graphs.edge_ptr.diff() - m.graphs.vertex_ptr.diff() + 1).clamp(min=0),
    "template instances": lambda matched: matched.instance_counts.sum(0),
}


@dataclass(frozen=True)
class Domain:
    """The applicability domain of a model, stored in `task.json`.

    Attributes:
        categories: for "x" and "edge_attr", the categories that occur in each column.
        has_instances: for each template, whether any training molecule has an instance of it.
        percentiles: the 1st and the 99th, of each size.
    """

    categories: dict[str, list[list[int]]]
    has_instances: list[bool]
    percentiles: dict[str, list[int]]

    @classmethod
    def measure(cls, matched: MatchedGraphs) -> Self:
        """`matched` is the training split, with categorical features."""
        percentiles = {}
        for name, measure_size in _SIZES.items():
            sizes = measure_size(matched).sort().values
            percentiles[name] = [int(sizes[len(sizes) // 100]), int(sizes[-1 - len(sizes) // 100])]
        categories = {
            name: [column.bincount().nonzero()[:, 0].tolist() for column in values.T]
            for name, values in (("x", matched.graphs.x), ("edge_attr", matched.graphs.edge_attr))
        }
        return cls(categories, matched.instance_counts.any(1).tolist(), percentiles)

    def list_warnings(self, matched: MatchedGraphs, features: Features) -> list[list[str]]:
        """Returns the warnings of each molecule."""
        warnings: list[list[str]] = [[] for _ in range(len(matched))]
        for index, description in self._find_unseen(matched, features):
            prefix = f"{warnings[index][0]}," if warnings[index] else "not in the training data:"
            warnings[index] = [f"{prefix} {description}"]
        for name, (low, high) in self.percentiles.items():
            sizes = _SIZES[name](matched)
            is_outside = sizes > _SIZE_FACTOR * high + _SIZE_MARGIN
            if name == "heavy atoms":
                is_outside |= 2 * sizes < low
            for index in is_outside.nonzero()[:, 0].tolist():
                warnings[index].append(
                    f"outside the training data: {int(sizes[index]):,} {name} (usually {low:,} "
                    f"to {high:,})"
                )
        return warnings

    def _find_unseen(self, matched: MatchedGraphs, features: Features) -> Iterator[tuple[int, str]]:
        graphs = matched.graphs
        for name, ptr in (("x", graphs.vertex_ptr), ("edge_attr", graphs.edge_ptr)):
            values = getattr(graphs, name)
            graph_indices = get_segment_ids(ptr, len(values))
            for column, seen in enumerate(self.categories[name]):
                is_unseen = ~torch.isin(values[:, column], torch.tensor(seen, dtype=torch.long))
                # An unseen stereo mark counts as unspecified.
                if column != STEREO_COLUMN and is_unseen.any():
                    pairs = torch.stack([graph_indices, values[:, column]], 1)[is_unseen]
                    for index, category in pairs.unique(dim=0).tolist():
                        yield index, describe_category(features, name, column, category)
        rows = zip(matched.templates, matched.instance_counts, self.has_instances, strict=True)
        for template, counts, is_seen in rows:
            for index in () if is_seen else counts.nonzero()[:, 0].tolist():
                yield index, _describe_template(template)


def join_warnings(by_model: Sequence[list[list[str]]]) -> list[str]:
    """Returns one cell for each molecule: the longest list that any model has for it."""
    return [max(map("; ".join, lists), key=len) for lists in zip(*by_model, strict=True)]


def _describe_template(template: Template) -> str:
    size = template.num_vertices
    return f"ring size {size}" if size > 2 and template == Template.cycle(size) else repr(template)
