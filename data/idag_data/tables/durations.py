"""Parses durations as people and programs write them, into seconds."""

import re
from collections.abc import Collection

HOURS_FIRST, MINUTES_FIRST = SPELLINGS = ("h:mm", "m:ss")
"""What a duration with one colon, such as 12:30, means in its column."""

_DAY = 86_400
_UNITS = {
    "y|yrs?|years?": 365.2425 * _DAY,
    "mos?|months?": 365.2425 * _DAY / 12,
    "wks?|weeks?": 7 * _DAY,
    "d|days?": _DAY,
    "h|hrs?|hours?": 3600,
    "m|mins?|minutes?": 60,
    "s|secs?|seconds?": 1,
    "ms|milliseconds?": 1e-3,
}
_AMOUNTS = "".join(rf"(?:(\d+(?:\.\d+)?) ?(?:{unit})(?![a-z]),? ?)?" for unit in _UNITS)
_DURATION = re.compile(rf"(-?){_AMOUNTS}(?:\+?(\d+):([0-5]\d)(?::([0-5]\d))?(\.\d+)?)?")
_ISO = re.compile(r"p((?:\d+d)?)(?:t([\d.hms]+))?")
_MAYBE_NOT_A_DURATION = re.compile(r"-?[\d.]+ ?[my]|\d0s|\d[ds]")  # Metres, yards, the 1990s, 3D.


def seconds(text: str, spelling: str = HOURS_FIRST) -> float | None:
    """Parses lower-case text such as "3 days 04:00:00", "1h 30m" or "pt90m", or returns None."""
    if iso := _ISO.fullmatch(text):
        text = f"{iso[1]}{iso[2] or ''}" + "0s" * text.endswith("m")
    if not (match := _DURATION.fullmatch(text)) or not text.strip("-"):
        return None
    sign, *amounts, first, second, third, fraction = match.groups()
    total = sum(float(n) * size for n, size in zip(amounts, _UNITS.values(), strict=True) if n)
    if first and not third and (fraction or spelling == MINUTES_FIRST):
        first, second, third = "0", first, second
    clock = 3600 * int(first or 0) + 60 * int(second or 0) + int(third or 0) + float(fraction or 0)
    if sign and total:  # As Python and pandas write it: -1 days +23:00:00 is an hour below zero.
        return clock - total
    return -clock if sign else total + clock


def spelling_of(texts: Collection[str]) -> str | None:
    """Returns the format of a column's distinct texts, or None unless nearly all are durations."""
    misfits = 0
    for text in texts:
        misfits += seconds(text) is None
        if misfits > len(texts) / 10:
            return None
    if all(map(_MAYBE_NOT_A_DURATION.fullmatch, texts)):
        return None
    colons = {text.count(":") for text in texts}
    has_seconds = any(text.count(":") == 2 and not text.endswith(":00") for text in texts)
    return MINUTES_FIRST if 1 in colons and has_seconds else HOURS_FIRST
