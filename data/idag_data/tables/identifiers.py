"""Finds the columns that only identify rows or people: ids, row numbers, names and free text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.errors import fold

_ID = re.compile(r"(?:^| )(?:id|uuid|guid|uid|identifier|mrn|ssn)(?: |$)|(?:user|patient|row)id$")
_PERSON = re.compile(
    r"(?:(?:full|first|last|given|family|sur|user|patient|customer|client|employee|student) ?)?name"
    r"|e ?mail(?: address)?|(?:tele)?phone(?: number)?|patient|subject|participant|customer"
)
_NUMBERING = re.compile(
    r"(?:.* )?(?:no|nr|num|number|index|idx|key|code|ref|reference|row|record|serial|accession"
    r"|case|sample|ticket|invoice|order)|.*id|#|column 1|unnamed 0"
)
_QUANTITY = re.compile(
    r"(?:^| )(?:year|yr|month|week|day|date|hour|minute|second|time|timestamp|t|age|dose|depth"
    r"|distance|temperature|price|size|count|step|cycle|epoch|period|visit|trial)s?(?: |$)"
)
_MIN_ROWS = 10
_MIN_DISTINCT = 20
_NEARLY_ALL = 0.8


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w#]", " ", name)
    return fold(spaced)


def _is_row_counter(values: NDArray[Any]) -> bool:
    """Tests whether distinct whole numbers nearly fill their range, or rise as a counter does."""
    if len(np.unique(values)) < len(values):
        return False
    steps = np.diff(values)
    is_counter = (steps > 0).all() and (np.ptp(steps) == 0 or np.ptp(values) < values[0])
    return bool(np.ptp(values) < 2 * len(values) or is_counter)


def _is_identifier(name: str, column: pd.Series, domain: NDArray[np.integer]) -> bool:
    is_text = column.dtype.kind == "O"
    filled = (column != "" if is_text else column.notna()).to_numpy()
    values, words = column.to_numpy()[filled], _words(name)
    if len(values) < _MIN_ROWS or column.dtype.kind == "M" or (not is_text and (values % 1).any()):
        return False
    distinct = len(pd.unique(values))
    if is_text and distinct >= _NEARLY_ALL * len(values):
        return True
    is_named = bool(_ID.search(words) or _PERSON.fullmatch(words))
    if is_named and distinct >= min(
        _NEARLY_ALL * len(values), max(_MIN_DISTINCT, len(values) / 50)
    ):
        return True
    if is_text or _QUANTITY.search(words):
        return False
    if distinct == len(values) and _NUMBERING.fullmatch(words) and not words.endswith("id"):
        return _is_row_counter(values) or len(values) >= 5 * _MIN_DISTINCT
    if distinct < _MIN_DISTINCT:
        return False
    if distinct == len(values):
        return _is_row_counter(values)
    by_domain = pd.Series(values).groupby(domain[filled])
    # A counter may restart in each domain.
    return bool((values - by_domain.transform("min") == by_domain.cumcount()).all())


def identifiers(frame: pd.DataFrame, domains: Sequence[str] | None = None) -> list[str]:
    """Lists the identifiers among typed columns.

    Those are texts that nearly all differ, whole numbers that count the rows of the table or of
    each domain, and many-valued columns named like an id or a person. A number that is named like a
    quantity, such as `year`, is never taken for a row number.
    """
    domain = np.zeros(len(frame), int) if domains is None else pd.factorize(pd.Series(domains))[0]
    return [name for name, column in frame.items() if _is_identifier(name, column, domain)]


def identifier_notice(name: str) -> str:
    """Returns the notice that a column was left out as an identifier."""
    return (
        f"Column {name!r} looks like a row id, a name or free text, which can give away the domain "
        f"or the label, so it is left out. To learn from it, pass --keep '{name}'."
    )
