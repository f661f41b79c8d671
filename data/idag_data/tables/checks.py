"""Warnings about what ruins multi-site studies."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from idag_data.errors import listed

_FEWEST_ROWS_TO_JUDGE = 10


def _is_row_id(column: pd.Series) -> bool:
    """Distinct texts, or distinct whole numbers that are nearly consecutive, sorted or so named."""
    if len(column) < _FEWEST_ROWS_TO_JUDGE or not column.is_unique or column.isna().any():
        return False
    if column.dtype == object:
        return True
    counts = np.ptp(column) < 2 * len(column) or column.sort_index().is_monotonic_increasing
    named = str(column.name).casefold().endswith(("id", "number", "no", "index"))
    return bool((column % 1 == 0).all() and (counts or named))


def _flat(column: pd.Series) -> str | None:
    values = column[column.notna() & (column != "")]
    if not len(values):
        return "empty"
    if values.nunique() > 1 or len(column) < _FEWEST_ROWS_TO_JUDGE:
        return None
    if len(values) < _FEWEST_ROWS_TO_JUDGE:
        return "nearly empty"
    return f"always {values.iloc[0]!r}" if column.dtype == object else f"always {values.iloc[0]:g}"


def row_id_warnings(frames: Mapping[str, pd.DataFrame]) -> dict[str, str]:
    """By column. Ids may count the whole table, or start again in each domain."""
    whole = pd.concat(frames.values())
    return {
        name: f"Column {name!r} looks like a row id, which can give away the domain or the label. "
        f"Leave it out with --ignore '{name}'."
        for name in whole
        if _is_row_id(whole[name]) or all(_is_row_id(frame[name]) for frame in frames.values())
    }


def table_warnings(frames: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """`frames` holds each domain's typed columns."""
    whole, ids = pd.concat(frames.values()), row_id_warnings(frames)
    yield from ids.values()
    for name in whole:
        if everywhere := _flat(whole[name]):
            yield f"Column {name!r} is {everywhere}, so it says nothing."
            continue
        for domain, frame in frames.items():
            if flat := _flat(frame[name]):
                code = flat.removeprefix("always ").strip("'")
                advice = f" If that means unknown, pass --missing '{name}={code}'."
                yield f"Column {name!r} is {flat} in {domain}.{advice if code != flat else ''}"
    content = whole.drop(columns=list(ids))
    repeats = content.duplicated()
    # Among a few categories, equal rows are expected and mean nothing.
    if repeats.any() and np.log(content.nunique().clip(1)).sum() > 2 * np.log(len(content)):
        yield (
            f"{repeats.sum():,} duplicate rows repeat an earlier one, and can leak into validation "
            f"or the test domain: lines {listed(sorted(content.index[repeats]))}."
        )
