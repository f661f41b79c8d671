"""Tells a quoted cell of several lines from rows that two stray quotes have swallowed."""

import re
from collections.abc import Sequence

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")


def _alike(row: Sequence[str], other: Sequence[str]) -> bool:
    """Tests whether two rows have as many cells, and numbers in mostly the same columns."""
    if len(row) != len(other):
        return False
    pairs = [(a.strip(), b.strip()) for a, b in zip(row, other, strict=True)]
    differ = sum(
        bool(_NUMBER.fullmatch(a)) != bool(_NUMBER.fullmatch(b)) for a, b in pairs if a and b
    )
    return differ <= len(row) // 4


def swallowing_cell(cells: Sequence[str], separator: str, width: int) -> int | None:
    """Gives the position of a cell whose lines, without the quotes, are rows of `width` cells."""
    for place, cell in enumerate(cells):
        if "\n" not in cell or separator not in cell:
            continue
        first, *rest = (line.split(separator) for line in cell.split("\n"))
        first, rest[-1] = [*cells[:place], *first], [*rest[-1], *cells[place + 1 :]]
        rest = [row for row in rest if "".join(row).strip()]
        if len(first) == width and 2 * sum(_alike(first, row) for row in rest) > len(rest):
            return place
    return None
