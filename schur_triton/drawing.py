"""Plots of templates' eigenspaces."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import networkx as nx
import numpy as np

from schur_triton.templates.template import Template, as_templates

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANEL_INCHES = 1.5
_MAX_COLUMNS = 10
_MAX_PANELS = 400


def draw_eigenspaces(templates: Sequence[Template], names: Sequence[str] | None = None) -> "Figure":
    """Draws each template once for each eigenvector: red where positive, blue where negative.

    Panels with one eigenvalue span an eigenspace, and so share a weight in a Schur layer.

    Args:
        templates: The templates to draw.
        names: A title for each template. By default, its `repr`.

    Returns:
        A matplotlib figure with one subfigure for each template.

    Raises:
        ValueError: If the templates have over 400 vertices in total, or `names` has another length.
    """
    from matplotlib.figure import Figure

    templates = as_templates(templates)
    sizes = [template.num_vertices for template in templates]
    if sum(sizes) > _MAX_PANELS:
        raise ValueError(f"a figure takes {_MAX_PANELS} eigenvectors at most, not {sum(sizes)}")
    columns = min(max(sizes), _MAX_COLUMNS)
    rows = [-(-size // columns) for size in sizes]
    heights = [_PANEL_INCHES * count + 0.5 for count in rows]
    figure = Figure((_PANEL_INCHES * max(columns, 3), sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(templates), squeeze=False, height_ratios=heights)[:, 0]
    for template, name, subfigure, count in zip(
        templates, names or map(repr, templates), subfigures, rows, strict=True
    ):
        subfigure.suptitle(name, x=0.01, ha="left", fontsize="medium", parse_math=False)
        graph = template.to_networkx()
        layout = nx.kamada_kawai_layout(graph)
        values = np.repeat(template.eigenvalues, template.multiplicities)
        for index, vector in enumerate(template.basis.T.numpy()):
            panel = subfigure.add_subplot(count, columns, index + 1, aspect="equal")
            style = {"node_color": vector / abs(vector).max(), "vmin": -1, "vmax": 1}
            nx.draw(graph, layout, panel, node_size=70, cmap="RdBu_r", edgecolors="k", **style)
            panel.margins(0.15)
            panel.set_title(f"λ = {values[index]:.4g}", fontsize="small")
    return figure
