"""Dates as people write them, and the features that they become."""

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
_IN_FIGURES = re.compile(rf"{_WEEKDAY}(\d\d?)[-/.] ?(\d\d?)[-/.] ?{_YEAR}(?!\d)")
_SPELLINGS = (
    _IN_FIGURES.pattern,
    rf"\d{{4}}[-/.年] ?(?:\d\d?|{_MONTH})[-/.月] ?\d\d?[日.]?",
    rf"{_DAY}[-/ ]?(?:of )?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    rf"\w{{3}} {_MONTH} +\d\d? [\d:]{{8}} \d{{4}}",
    r"\d\d?\.?[-/ ][^\W\d]{3,9}\.?[-/ ]\d{4}",  # Another language's month, to be refused by name.
)
DATE = re.compile(rf"{_WEEKDAY}(?:{'|'.join(_SPELLINGS)})(?:(?:t|,? +)(?:at )?\d.*)?")
_ZONE = re.compile(r"(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(?:z|utc|gmt|[a-z]{1,3}t)?(?:[+-][\d:]{1,5})?$")

_MOST_YEARS_AHEAD = 15
_WIDE_GAP, _LEAST_GAP = 10, 3  # In years that a column does not have.

GRID = 2.0**28
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}
"""Their lengths in days."""


def orders_shown(texts: Sequence[str]) -> dict[str, str]:
    """Finds a text that proves each order of day and month, and an ambiguous one as "open"."""
    shown: dict[str, str] = {}
    for text in texts:
        if (match := _IN_FIGURES.match(text)) and int(match[1]) != int(match[2]):
            first, second = int(match[1]), int(match[2])
            order = "day-first" if first > 12 else "month-first" if second > 12 else "open"
            shown.setdefault(order, text)
    return shown


def parse(texts: Sequence[str], order: str | None) -> NDArray[np.datetime64]:
    """Parses dates and clock times as written, ignoring time zones. Other texts become NaT."""
    plain = [re.sub("[年月] ?", "-", _ZONE.sub(r"\1", t)).replace("日", "").upper() for t in texts]
    dated = np.array([bool(DATE.fullmatch(t) or re.fullmatch(r"\d{8}", t)) for t in texts], bool)
    figures = [_IN_FIGURES.match(text) for text in texts]
    ordered = np.array([bool(match) for match in figures], bool)
    if order != "year-first":  # pandas would take an impossible day for the year.
        dated &= np.array([not m or max(int(m[1]), int(m[2])) <= 31 for m in figures], bool)
    times = np.full(len(texts), "NaT", "datetime64[us]")
    for rows, own in ((dated & ordered, order), (dated & ~ordered, None)):
        times[rows] = pd.to_datetime(
            np.array(plain, object)[rows],
            format="mixed",
            dayfirst=own == "day-first",
            yearfirst=own == "year-first",
            errors="coerce",
            utc=True,
        ).tz_localize(None)
    return times


def years(times: NDArray[np.datetime64]) -> NDArray[np.int64]:
    return times.astype("datetime64[Y]").astype(np.int64) + 1970


def lack_a_century(texts: Sequence[str], times: NDArray[np.datetime64]) -> NDArray[np.bool_]:
    """Marks the parsed texts whose year has two digits."""
    pairs = zip(texts, years(times).tolist(), strict=True)
    return np.array([f"{year:04}" not in text for text, year in pairs], bool)


def last_year(found: NDArray[np.int64], are_short: bool) -> int | None:
    """Gives the end of the hundred years in which a column's two-digit years lie.

    The century turns in a gap between the years that were `found`, so that they keep their order:
    at the present if there is a wide gap there, and otherwise at the widest. No gap gives None.
    """
    now = datetime.date.today().year
    horizon = now + _MOST_YEARS_AHEAD
    if are_short:
        found = np.unique(now - (now - found) % 100)
        gaps = np.diff(found, append=found[0] + 100)
        cut = len(gaps) - 1 if gaps[-1] >= min(_WIDE_GAP, gaps.max()) else gaps.argmax()
        if gaps[cut] < _LEAST_GAP:
            return None
        latest, gap = int(horizon - (horizon - found[cut]) % 100), int(gaps[cut])
    else:
        latest, gap = int(found.max()), 100 - int(np.ptp(found))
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
