"""The linear maps between P-tensors (Schur Nets, Appendix E), written as einsum writes them.

In `"aI->au"`, the letters a, b and c pass from the source to the target. i, j and k are summed, and
u, v and w are broadcast. A lower-case letter ranges over the intersection of the two domains, and
an upper-case letter over all vertices of its domain.
"""

from functools import cache
from itertools import permutations, product

FREE, SHARED, FULL = "abc", "ijk", "IJK"
MAX_ORDER = len(FREE)

_AS_TARGET = str.maketrans(SHARED + FULL, "uvwUVW")


def transfer_names(source_order: int, target_order: int) -> tuple[str, ...]:
    """Returns the names of the maps between overlapping domains, such as `"aI->au"`.

    Args:
        source_order: the order of the input, from 0 to 3.
        target_order: the order of the output, from 0 to 3.

    Returns:
        The names, in the order of `transfer`'s weights and output channels.

    Raises:
        ValueError: if an order is out of range.
    """
    return _list_names(source_order, target_order, overlapping=True)


def linmap_names(source_order: int, target_order: int) -> tuple[str, ...]:
    """Returns the names of the maps within one domain, such as `"I->U"`.

    Args:
        source_order: the order of the input, from 0 to 3.
        target_order: the order of the output, from 0 to 3.

    Returns:
        The names, in the order of `transfer`'s weights and output channels.

    Raises:
        ValueError: if an order is out of range.
    """
    return _list_names(source_order, target_order, overlapping=False)


def _list_names(source_order: int, target_order: int, overlapping: bool) -> tuple[str, ...]:
    return tuple(
        f"{reduction}->{broadcast.translate(_AS_TARGET)}"
        for reductions, broadcasts in factor_patterns(source_order, target_order, overlapping)
        for reduction, broadcast in product(reductions, broadcasts)
    )


@cache
def factor_patterns(
    source_order: int, target_order: int, overlapping: bool
) -> tuple[tuple[list[str], list[str]], ...]:
    """Returns the reductions to each order, from 0 up, with the broadcasts from that order.

    Each pair of a reduction and a broadcast is one map. A broadcast is written as its transpose.
    """
    for name, order in (("source_order", source_order), ("target_order", target_order)):
        if order not in range(MAX_ORDER + 1):
            raise ValueError(f"{name} must be from 0 to {MAX_ORDER}, not {order!r}")
    alphabets = (SHARED, FULL, FREE) if overlapping else (FULL, FREE)
    sources = _list_patterns(source_order, alphabets)
    targets = _list_patterns(target_order, alphabets)
    factors = []
    for free in (FREE[:rank] for rank in range(min(source_order, target_order) + 1)):
        reductions = [pattern for pattern in sources if select_letters(pattern, FREE) == free]
        broadcasts = [pattern for pattern in targets if select_letters(pattern, FREE) == free]
        tables = [str.maketrans(free, "".join(order)) for order in permutations(free)]
        factors.append((reductions, [p.translate(table) for p in broadcasts for table in tables]))
    return tuple(factors)


def select_letters(pattern: str, alphabet: str) -> str:
    """Returns the letters of `alphabet` in `pattern`, in order of first appearance."""
    return "".join(letter for letter in dict.fromkeys(pattern) if letter in alphabet)


def _list_patterns(order: int, alphabets: tuple[str, ...]) -> list[str]:
    """Each axis repeats an earlier letter, or takes the next letter of an alphabet."""
    if not order:
        return [""]
    return [
        start + letter
        for start in _list_patterns(order - 1, alphabets)
        for letter in (
            *dict.fromkeys(start),
            *(a[len(select_letters(start, a))] for a in alphabets),
        )
    ]
