"""Parses dates as people write them, and derives their periodic features."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:\d{4}|\d\d)"
_NUMERIC_DATE = re.compile(rf"{_WEEKDAY}(\d\d?)[-/.] ?(\d\d?)[-/.] ?{_YEAR}(?!\d)")
_SPELLINGS = (
    _NUMERIC_DATE.pattern,
    rf"\d{{4}}[-/.年] ?(?:\d\d?|{_MONTH})[-/.月] ?\d\d?[日.]?",
    rf"{_DAY}[-/ ]?(?:of )?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    rf"\w{{3}} {_MONTH} +\d\d? [\d:]{{8}} \d{{4}}",
    r"\d\d?\.?[-/ ][^\W\d]{3,9}\.?[-/ ]\d{4}",  # Another language's month, to be refused by name.
)
DATE = re.compile(rf"{_WEEKDAY}(?:{'|'.join(_SPELLINGS)})(?:(?:t|,? +)(?:at )?\d.*)?")
_ZONE = re.compile(r"(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(?:z|utc|gmt|[a-z]{1,3}t)?(?:[+-][\d:]{1,5})?$")

_MAX_YEARS_AHEAD = 15
_WIDE_GAP, _MIN_GAP = 10, 3  # Between consecutive years of a column.

GRID = 2.0**28  # Periodic features are rounded to multiples of 1 / GRID.
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}
"""The length of each period, in days."""


def order_evidence(texts: Sequence[str]) -> dict[str, str]:
    """Returns one example each of "day-first", "month-first" and "ambiguous" dates, if any."""
    evidence: dict[str, str] = {}
    for text in texts:
        if (match := _NUMERIC_DATE.match(text)) and int(match[1]) != int(match[2]):
            first, second = int(match[1]), int(match[2])
            order = "day-first" if first > 12 else "month-first" if second > 12 else "ambiguous"
            evidence.setdefault(order, text)
    return evidence


def parse(texts: Sequence[str], order: str | None) -> NDArray[np.datetime64]:
    """Parses dates and clock times as written, ignoring time zones. Other texts become NaT."""
    bare = [re.sub("[年月] ?", "-", _ZONE.sub(r"\1", t)).replace("日", "").upper() for t in texts]
    is_date = np.array([bool(DATE.fullmatch(t) or re.fullmatch(r"\d{8}", t)) for t in texts], bool)
    matches = [_NUMERIC_DATE.match(text) for text in texts]
    needs_order = np.array([bool(match) for match in matches], bool)
    if order != "year-first":  # pandas would take an impossible day for the year.
        is_date &= np.array([not m or max(int(m[1]), int(m[2])) <= 31 for m in matches], bool)
    times = np.full(len(texts), "NaT", "datetime64[us]")
    for rows, row_order in ((is_date & needs_order, order), (is_date & ~needs_order, None)):
        times[rows] = pd.to_datetime(
            np.array(bare, object)[rows],
            format="mixed",
            dayfirst=row_order == "day-first",
            yearfirst=row_order == "year-first",
            errors="coerce",
            utc=True,
        ).tz_localize(None)
    return times


def years(times: NDArray[np.datetime64]) -> NDArray[np.int64]:
    """Returns the calendar year of each time."""
    return times.astype("datetime64[Y]").astype(np.int64) + 1970


def lack_a_century(texts: Sequence[str], times: NDArray[np.datetime64]) -> NDArray[np.bool_]:
    """Marks the parsed texts whose year has two digits."""
    pairs = zip(texts, years(times).tolist(), strict=True)
    return np.array([f"{year:04}" not in text for text, year in pairs], bool)


def last_year(seen_years: NDArray[np.int64], are_short: bool) -> int | None:
    """Returns the last year of the hundred in which a column's two-digit years lie.

    The century turns in a gap between the `seen_years`, so that they keep their order: at the
    present if there is a wide gap there, and otherwise at the widest. Returns None if there is no
    gap.
    """
    now = datetime.date.today().year
    horizon = now + _MAX_YEARS_AHEAD
    if are_short:
        seen_years = np.unique(now - (now - seen_years) % 100)
        gaps = np.diff(seen_years, append=seen_years[0] + 100)
        cut = len(gaps) - 1 if gaps[-1] >= min(_WIDE_GAP, gaps.max()) else gaps.argmax()
        if gaps[cut] < _MIN_GAP:
            return None
        latest, gap = int(horizon - (horizon - seen_years[cut]) % 100), int(gaps[cut])
    else:
        latest, gap = int(seen_years.max()), 100 - int(np.ptp(seen_years))
    return max(latest, min(latest + gap // 2, horizon))


def in_century(times: NDArray[np.datetime64], last: int) -> NDArray[np.datetime64]:
    """Moves times by whole centuries, into the hundred years that end with `last`."""
    months = times.astype("datetime64[M]")
    moved = months + (last - years(times)) // 100 * np.timedelta64(1200, "M")
    return moved + (times - months)


def days(times: Any) -> NDArray[np.float64]:
    """Converts times to days since 1970, with NaN for blanks."""
    return (np.asarray(times, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def waves(elapsed: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """Encodes each time's place in the year, the week and the day as a sine and a cosine.

    They are rounded, or a tree could split on the rounding errors of sin(π).
    """
    return {
        f"{cycle} {wave.__name__}": np.round(wave(2 * np.pi * (elapsed % length) / length) * GRID)
        / GRID
        for cycle, length in CYCLES.items()
        for wave in (np.sin, np.cos)
    }
