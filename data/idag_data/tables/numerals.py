"""Numbers as people write them: decimal marks, thousands separators, signs and units."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
"""By decimal mark, the pattern of a number."""
NUMBER_WITH_UNIT = re.compile(
    r"[<>≤≥~(]?=? ?[+-]?[$€£¥]? ?[+-]?[.,]?\d[\d.,' ]*+(?:e[+-]?\d+)?[^\d]{0,8}"
)
TO_FLOAT = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
"""By decimal mark, the translation to Python's syntax."""

_DELETE_NUMBER_CHARACTERS = str.maketrans("", "", "0123456789.+-eE")
_ACCOUNTING_NEGATIVE = re.compile(r"\((\.?\d[\d.,' ]*)\)|(\.?\d[\d.,' ]*)-")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII = _FULL_WIDTH | str.maketrans("−’\u00a0\u202f\u2009\u3000", "-'    ")


def normalise(text: str) -> str:
    """Normalises a text's digits, signs, spaces and letter case. "(5)" and "5-" become "-5"."""
    text = (text if text.isascii() else text.translate(_TO_ASCII)).lower().strip()
    if text.endswith((")", "-")) and (negative := _ACCOUNTING_NEGATIVE.fullmatch(text)):
        return f"-{negative[1] or negative[2]}"
    return text


def parse_simple(cells: list[Any]) -> tuple[NDArray[np.float64], list[str]] | None:
    """Parses in one call a column whose cells are all empty or like -12.5, as most are.

    Returns the numbers and the decimal marks that fit. Returns None for any other column, and for
    one in which every full stop could be a thousands separator.
    """
    try:
        if (text := "".join(cells)).translate(_DELETE_NUMBER_CHARACTERS):
            return None
        values = np.array([cell or "nan" for cell in cells] if "" in cells else cells, float)
    except (TypeError, ValueError):
        return None
    if "." not in text:
        return values, list(NUMBER)
    may_be_thousands = all(map(NUMBER[","].fullmatch, map(str.lower, filter(None, cells))))
    return None if may_be_thousands else (values, ["."])
