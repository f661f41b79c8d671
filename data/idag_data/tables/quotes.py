"""Detects two stray quotes in a text table, which join the rows between them into one cell."""

import re
from collections.abc import Sequence

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")


def _similar_rows(row: Sequence[str], other: Sequence[str]) -> bool:
    """Tests whether two rows have as many cells, and numbers in mostly the same columns."""
    if len(row) != len(other):
        return False
    pairs = [(a.strip(), b.strip()) for a, b in zip(row, other, strict=True)]
    differ = sum(
        bool(_NUMBER.fullmatch(a)) != bool(_NUMBER.fullmatch(b)) for a, b in pairs if a and b
    )
    return differ <= len(row) // 4


def swallowing_cell(cells: Sequence[str], separator: str, width: int) -> int | None:
    """Returns the position of a quoted cell whose lines look like rows of `width` cells."""
    for position, cell in enumerate(cells):
        if "\n" not in cell or separator not in cell:
            continue
        first, *rest = (line.split(separator) for line in cell.split("\n"))
        first, rest[-1] = [*cells[:position], *first], [*rest[-1], *cells[position + 1 :]]
        rest = [row for row in rest if "".join(row).strip()]
        if len(first) == width and 2 * sum(_similar_rows(first, row) for row in rest) > len(rest):
            return position
    return None
