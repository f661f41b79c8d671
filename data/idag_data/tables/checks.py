"""Warnings about a table: row ids, constant columns, duplicate rows and label leakage."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.errors import listed
from idag_data.tables.scale import varies

MOST_DOMAINS_NAMED = 20
"""More domains than this share one warning of a kind."""

_MIN_ROWS_TO_JUDGE = 10

_MAX_ROWS_SAMPLED = 5000
_MIN_CHANGES = 12
_CLASSES_LEFT = 0.05  # Of the changes of class between neighbouring rows that chance gives.
_VARIANCE_LEFT = 0.005


def _is_row_id(name: str, column: NDArray[Any], lines: NDArray[Any]) -> bool:
    """Tests whether a column looks like a row id.

    That means distinct texts, or distinct whole numbers that are nearly consecutive, sorted, or
    named like an id.
    """
    if len(column) < _MIN_ROWS_TO_JUDGE or column.dtype.kind == "M" or pd.isna(column).any():
        return False
    if column.dtype == object:
        return len(set(column)) == len(column)
    if (column % 1).any() or len(np.unique(column)) < len(column):
        return False
    is_counter = np.ptp(column) < 2 * len(column) or (np.diff(column[lines.argsort()]) > 0).all()
    return bool(is_counter or name.casefold().endswith(("id", "number", "no", "index")))


def _constancy(column: NDArray[Any]) -> str | None:
    """Describes a column that is empty or constant. Returns None if it varies."""
    values = column[pd.notna(column)]
    values = values[values != ""] if column.dtype == object else values
    if not len(values):
        return "empty"
    numeric = column.dtype.kind == "f"
    differ = varies(values) if numeric else (values != values[0]).any()
    if differ or len(column) < _MIN_ROWS_TO_JUDGE:
        return None
    if len(values) < _MIN_ROWS_TO_JUDGE:
        return "nearly empty"
    if column.dtype.kind == "M":
        return "the same date"
    return f"always {values[0]:.12g}" if numeric else f"always {values[0]!r}"


def _is_tick_box(column: NDArray[Any]) -> bool:
    """Tests whether a column has one repeated value, and otherwise blanks."""
    ticks = column[pd.notna(column) & (column != "" if column.dtype == object else True)]
    return 1 < len(ticks) < len(column) and bool((ticks == ticks[0]).all())


def _constant_in_domains(name: str, column: NDArray[Any], rows: dict[str, slice]) -> Iterator[str]:
    min_rows = _MIN_ROWS_TO_JUDGE if len(rows) > MOST_DOMAINS_NAMED else 0
    judged = {domain: s for domain, s in rows.items() if s.stop - s.start >= min_rows}
    states = {domain: state for domain, s in judged.items() if (state := _constancy(column[s]))}
    if len(states) > MOST_DOMAINS_NAMED:
        yield f"Column {name!r} is constant or empty in {len(states):,} domains: {listed(states)}."
        return
    for domain, state in states.items():
        code = state.removeprefix("always ").strip("'")
        advice = f" If that means unknown, pass --missing '{name}={code}'."
        yield f"Column {name!r} is {state} in {domain}.{advice if code != state else ''}"


def _columns(
    frames: Mapping[str, pd.DataFrame],
) -> Iterator[tuple[str, NDArray[Any], dict[str, slice]]]:
    """Yields each column's name, its values in all domains, and each domain's slice of them."""
    ends = np.cumsum([len(frame) for frame in frames.values()])
    rows = {n: slice(end - len(frames[n]), end) for n, end in zip(frames, ends, strict=True)}
    for name, column in pd.concat(frames.values()).items():
        yield name, column.to_numpy(), rows


def row_id_warnings(frames: Mapping[str, pd.DataFrame]) -> dict[str, str]:
    """Returns a warning for each column of ids, which may start again in each domain."""
    lines = np.concatenate([frame.index for frame in frames.values()])
    return {
        name: f"Column {name!r} is learned from, but looks like a row id, which can give away the "
        f"domain or the label. If it is one, pass --ignore '{name}'."
        for name, column, rows in _columns(frames)
        if _is_row_id(name, column, lines)
        or all(_is_row_id(name, column[span], lines[span]) for span in rows.values())
    }


def table_warnings(frames: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """Yields warnings about a table. `frames` holds each domain's typed columns."""
    whole, ids = pd.concat(frames.values()), row_id_warnings(frames)
    yield from ids.values()
    for name, column, rows in _columns(frames):
        if _is_tick_box(column):
            continue
        if everywhere := _constancy(column):
            yield f"Column {name!r} is {everywhere}, so it says nothing."
            continue
        yield from _constant_in_domains(name, column, rows)
    content = whole.drop(columns=list(ids))
    repeats = content.duplicated()
    # Among a few categories, equal rows are expected and mean nothing.
    if repeats.any() and np.log(content.nunique().clip(1)).sum() > 2 * np.log(len(content)):
        yield (
            f"{repeats.sum():,} duplicate rows repeat an earlier one, and can leak into validation "
            f"or the test domain: lines {listed(sorted(content.index[repeats]))}."
        )


def leakage_notices(columns: pd.DataFrame, y: NDArray[Any]) -> Iterator[str]:
    """Yields a warning for each column that alone nearly determines the label.

    Sorted by such a column, neighbouring rows have the same class, or nearly the same target. A
    float `y` is a regression target.
    """
    rows = np.random.default_rng(0).permutation(len(y))[:_MAX_ROWS_SAMPLED]
    _, label, counts = np.unique(y[rows], return_inverse=True, return_counts=True)
    changes = (
        len(rows) - counts @ counts / max(len(rows), 1) - (len(counts) - 1) * (y.dtype.kind != "f")
    )
    if changes < _MIN_CHANGES:
        return
    ranks = (np.cumsum(counts) - counts / 2)[label]
    for name, column in columns.iloc[rows].items():
        values = column.to_numpy() if column.dtype.kind in "fM" else pd.factorize(column)[0]
        steps = np.diff(ranks[np.argsort(values, kind="stable")])
        if y.dtype.kind == "f":
            leaks = np.mean(steps**2) < _VARIANCE_LEFT * 2 * ranks.var()
        else:
            leaks = np.count_nonzero(steps) - (len(counts) - 1) < _CLASSES_LEFT * changes
        if leaks:
            yield (
                f"Column {name!r} gives the label away: it alone predicts it almost perfectly. If "
                f"it is not known when a prediction is needed, pass --ignore '{name}'."
            )
