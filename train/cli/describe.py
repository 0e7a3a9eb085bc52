"""Print the paper's Table 4 for any templates, and draw their eigenspaces.

|Aut| is the number of automorphisms. Schur is the number of maps of a Schur layer: one for each
eigenspace. Complete is that of all first-order equivariant maps, the sum of the irreps' squared
multiplicities. Irreps is the sum of those multiplicities.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from train.cli.train import run_command
from train.config.templates import TEMPLATE_SYNTAX, parse_template_token, parse_templates
from train.errors import raise_user_error

# The paper has one row for all cliques.
TABLE_4 = (
    *("ring:6", "ring:5", "ring:4", "ring:3", "star:5", "star:4", "path:3", "clique:12"),
    *("shape:C1(C)CCCC1", "shape:C1(C)CCCCC1"),
)


def describe_templates(tokens: Sequence[str], image_path: Path | None) -> None:
    from schur_triton.drawing import draw_eigenspaces
    from train.data.elements import get_ogb_elements

    rows = []
    for token in tokens:
        parsed = parse_templates([token], get_ogb_elements())
        rows += [(template, token if len(parsed) == 1 else repr(template)) for template in parsed]
    if image_path:
        with raise_user_error(f"Cannot draw {image_path}: "):
            draw_eigenspaces(*zip(*rows, strict=True)).savefig(image_path)
    print(f"{'Vertices':>8} {'|Aut|':>10} {'Schur':>6} {'Complete':>9} {'Irreps':>7}  Template")
    for template, name in rows:
        print(
            f"{template.num_vertices:8} {template.num_automorphisms:10} "
            f"{template.num_eigenspaces:6} {template.num_equivariant_maps:9} "
            f"{template.num_irreps:7}  {name}"
        )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m train.describe", description=__doc__)
    add = parser.add_argument
    description = f"{TEMPLATE_SYNTAX}; default: Table 4"
    add("tokens", nargs="*", type=parse_template_token, metavar="TEMPLATE", help=description)
    add("--draw", type=Path, metavar="FILE", help="save the eigenspaces as .png, .svg or .pdf")
    args = parser.parse_args(argv)
    return run_command(lambda: describe_templates(args.tokens or TABLE_4, args.draw))
