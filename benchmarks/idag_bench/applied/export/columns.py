"""`Column.encode` in ONNX: from one input for each raw column to the model's features."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from idag_bench.applied.export.graph import Graph, Value, integers
from idag_data.pipeline.encoding import FARTHEST, RARE, Column
from idag_data.tables import durations
from idag_data.tables.dates import CYCLES, GRID
from idag_data.tables.names import BLANKS, name_key

_FEEDING = {
    "number": ("float64", "a number; NaN is blank"),
    "date": ("float64", "seconds since 1970-01-01 00:00 on the local clock; NaN is blank"),
    "category": ("string", 'a category; "" or an unseen one is blank'),
}
_SECONDS_A_DAY = np.float64(86_400)
_ZERO = np.float64(0)
_MOST_MIXED_GAPS = 3


def described(column: Column) -> dict[str, Any]:
    """Says how to feed a column."""
    dtype, meaning = _FEEDING[column.kind]
    if column.spelling in durations.SPELLINGS:
        meaning = "a duration in seconds; NaN is blank"
    elif RARE in (column.shares or ()):
        meaning = 'a category; "" is blank, and an unseen one is rare'
    own = {"categories": list(column.shares)} if column.shares else {}
    return {"name": column.name, "kind": column.kind, "type": dtype, "meaning": meaning} | own


def _spellings(key: str) -> Iterator[str]:
    """Yields the usual ways to write a category, each with its letters A to Z in lower case.

    ONNX can lower those letters, and has no other part of `name_key`.
    """
    cases = {key, key.upper(), key.title(), key.capitalize(), key.upper().lower()}
    cases |= {each.replace("ss", "ß") for each in cases}
    for case in sorted({each.encode().lower().decode() for each in cases}):
        gaps = case.count(" ")
        mixed = itertools.product(" _", repeat=gaps)
        for marks in map(iter, mixed if gaps <= _MOST_MIXED_GAPS else (" " * gaps, "_" * gaps)):
            body = re.sub(" ", lambda _: next(marks), case)  # noqa: B023
            for parts in itertools.product(("", " "), [body], ("", ".", ".0", ".00"), ("", " ")):
                if name_key(text := "".join(parts)) == key:
                    yield text


def _codes(column: Column, missing: Sequence[str]) -> dict[str, int]:
    """Maps each spelling to its category's place. A blank's is −1, unless it is a tick box's."""
    places = {key: code for code, key in enumerate(column.shares or ()) if key != RARE}
    if "" in places or RARE in (column.shares or ()):
        blanks = [*sorted(BLANKS), *map(name_key, missing)]
        places = dict.fromkeys(blanks, places.get("", -1)) | places
    known: dict[str, int] = {}
    for key, code in places.items():
        if name_key(key) in column.exact:
            texts = {key, f" {key}", f"{key} ", f" {key} "}
        else:
            texts = {key, *_spellings(key)}
            cases = (str.upper, str.title, str.capitalize) if column.exact else ()
            texts |= {case(text) for text in texts for case in cases}
        known |= dict.fromkeys(sorted(texts), code)
    return known


def _indicators(g: Graph, column: Column, missing: Sequence[str]) -> Value:
    shares, known = column.shares or {}, _codes(column, missing)
    # StringNormalizer mishandles an empty input, so it is given one more text.
    texts = g.op("Concat", g.input(column.name, object), np.array([""], object), axis=0)
    if not column.exact:
        texts = g.op(
            "StringNormalizer", texts, case_change_action="LOWER", is_case_sensitive=1, locale="C"
        )
    codes = g.op(
        "LabelEncoder",
        texts,
        domain="ai.onnx.ml",
        keys_strings=list(known),
        values_int64s=list(known.values()),
        default_int64=list(shares).index(RARE) if RARE in shares else -1,
    )
    codes = g.reshape(g.slice(codes, [0], [-1]), [-1, 1])
    chosen = g.cast(g.op("Equal", codes, integers(range(len(shares)))), np.float32)
    centred = g.op("Sub", chosen, np.array([*shares.values()], np.float32))
    return g.op("Where", g.op("Less", codes, integers(0)), np.float32(0), centred)


def _within(g: Graph, x: Value, limit: float) -> Value:
    """Casts to float32, with 0 for NaN and for what is beyond the limit."""
    near = g.op("LessOrEqual", g.op("Abs", x), np.float64(limit))
    return g.cast(g.op("Where", near, x, _ZERO), np.float32)


def _cosine(g: Graph, angle: Value) -> Value:
    """The sine of the way to the nearer zero, since older runtimes have no float64 `Cos`."""
    first, second = np.float64(np.pi / 2), np.float64(3 * np.pi / 2)
    falling = g.op("Add", g.op("Sub", first, angle), np.cos(first))
    rising = g.op("Add", g.op("Sub", angle, second), np.cos(second))
    return g.op("Sin", g.op("Where", g.op("Less", angle, np.float64(np.pi)), falling, rising))


def _wave(g: Graph, days: Value, wave: str, mean: float) -> Value:
    cycle, function = wave.split()
    length = np.float64(CYCLES[cycle])
    phase = g.op("Mod", days, length, fmod=1)
    phase = g.op("Where", g.op("Less", phase, _ZERO), g.op("Add", phase, length), phase)
    angle = g.op("Div", g.op("Mul", phase, np.float64(2 * np.pi)), length)
    value = g.op("Sin", angle) if function == "sin" else _cosine(g, angle)
    value = g.op("Div", g.op("Round", g.op("Mul", value, np.float64(GRID))), np.float64(GRID))
    return _within(g, g.op("Sub", value, np.float64(mean)), np.inf)


def encoded(g: Graph, columns: Sequence[Column], missing: Mapping[str, list[Any]]) -> Value:
    """Adds an input for each used column, and returns the float32 features, [rows, features].

    `missing` has, by column, the values that stand for a blank.
    """
    blocks: list[tuple[Value, Sequence[int]]] = []  # Each with its features' places.
    numbers: list[tuple[Value, int, float, float]] = []
    width = 0
    for column in columns:
        start, width = width, width + len(column.features)
        if column.shares:
            indicators = _indicators(g, column, missing.get(column.name, ()))
            blocks.append((indicators, range(start, width)))
        elif column.is_used:
            x = g.op("Unsqueeze", g.input(column.name, np.float64), integers([1]))
            for code in missing.get(column.name, ()):
                x = g.op("Where", g.op("Equal", x, np.float64(code)), np.float64(np.nan), x)
            x = g.op("Div", x, _SECONDS_A_DAY) if column.kind == "date" else x
            if column.blank is not None:
                x = g.op("Where", g.op("Equal", x, x), x, np.float64(column.blank))
            numbers.append((x, start, column.mean, column.spread))
            for place, (wave, mean) in enumerate((column.waves or {}).items(), start + 1):
                blocks.append((_wave(g, x, wave, mean), [place]))
    if numbers:  # All at once, so that a wide table's graph stays small.
        values, places, means, spreads = zip(*numbers, strict=True)
        centred = g.op("Sub", g.op("Concat", *values, axis=1), np.array(means, np.float64))
        scaled = g.op("Div", centred, np.array(spreads, np.float64))
        blocks.append((_within(g, scaled, FARTHEST), places))
    filled = [place for _, own in blocks for place in own]
    order = np.full(width, len(filled), np.int64)  # An unused column reads a last one, of zeros.
    order[filled] = range(len(filled))
    joined = g.op("Concat", *(block for block, _ in blocks), axis=1)
    return g.op("Gather", g.op("Pad", joined, integers([0, 0, 0, 1])), order, axis=1)
