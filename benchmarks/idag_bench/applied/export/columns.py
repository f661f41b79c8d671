"""Translates `Column.encode` to ONNX: from one input for each raw column to the features."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from idag_bench.applied.export.graph import GraphBuilder, Value, integers
from idag_data.errors import InputError, fold
from idag_data.options import Options
from idag_data.tables import durations
from idag_data.tables.cells import Cells
from idag_data.tables.dates import CYCLES, GRID
from idag_data.tables.encoding import MAX_DEVIATIONS, RARE, Column
from idag_data.tables.names import BLANKS, name_key

_INPUT_TYPES = {
    "number": ("float64", "a number; NaN is blank"),
    "date": ("float64", "seconds since 1970-01-01 00:00 on the local clock; NaN is blank"),
    "category": ("string", 'a category; "" or an unseen one is blank'),
}
_SECONDS_A_DAY = np.float64(86_400)
_ZERO = np.float64(0)
_MOST_MIXED_GAPS = 3


def describe_input(column: Column) -> dict[str, Any]:
    """Returns a column's entry in the metadata: its name, kind and type, and how to feed it."""
    dtype, meaning = _INPUT_TYPES[column.kind]
    if column.spelling in durations.SPELLINGS:
        meaning = "a duration in seconds; NaN is blank"
    elif RARE in (column.shares or ()):
        meaning = 'a category; "" is blank, and an unseen one is rare'
    entry = {"name": column.name, "kind": column.kind, "type": dtype, "meaning": meaning}
    return {**entry, "categories": list(column.shares)} if column.shares else entry


def _missing_codes(column: Column, options: Options) -> list[str]:
    """Returns the codes that the run's `--missing COLUMN=CODE` options give this column."""
    assignments = (text.partition("=") for text in options.missing)
    return [code for name, _, code in assignments if fold(name) == fold(column.name)]


def _parse_code(code: str, column: Column, options: Options) -> float:
    """Returns the number that a `--missing` code is fed as, or NaN if the code is a word.

    A date, or a number with a decimal comma, is parsed as training parsed the column's cells.
    """
    is_date = column.kind == "date"
    if not is_date and not np.isnan(number := pd.to_numeric(code, errors="coerce")):
        return float(number)
    spelling = {"date_order" if is_date else "decimal": column.spelling} if column.spelling else {}
    options = dataclasses.replace(options, missing=(), **spelling)  # type: ignore[arg-type]
    cells = Cells(pd.DataFrame({column.name: [code]}, dtype=object), "--missing", options)
    try:
        if not is_date:
            return float(cells.numbers(column.name)[0])
        return float((cells.dates(column.name)[0] - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    except InputError:
        return np.nan


def _spellings(key: str) -> Iterator[str]:
    """Yields the usual ways to write a category, each with its letters A to Z in lower case.

    ONNX can lower those letters but cannot do the rest of `name_key`, so the spellings are listed.
    """
    cases = {key, key.upper(), key.title(), key.capitalize(), key.upper().lower()}
    cases |= {case.replace("ss", "ß") for case in cases}
    for case in sorted({case.encode().lower().decode() for case in cases}):
        gaps = case.count(" ")
        mixed = itertools.product(" _", repeat=gaps)
        for marks in mixed if gaps <= _MOST_MIXED_GAPS else (" " * gaps, "_" * gaps):
            body = "".join(map("".join, zip(case.split(" "), [*marks, ""], strict=True)))
            for parts in itertools.product(("", " "), [body], ("", ".", ".0", ".00"), ("", " ")):
                if name_key(text := "".join(parts)) == key:
                    yield text


def _category_indices(column: Column, missing: Sequence[str]) -> dict[str, int]:
    """Maps each spelling to its category's index. A blank maps to −1, except in a tick box."""
    indices = {key: code for code, key in enumerate(column.shares or ()) if key != RARE}
    if "" in indices or RARE in (column.shares or ()):
        blanks = [*sorted(BLANKS), *map(name_key, missing)]
        indices = dict.fromkeys(blanks, indices.get("", -1)) | indices
    by_spelling: dict[str, int] = {}
    for key, code in indices.items():
        if name_key(key) in column.exact:
            texts = {key, f" {key}", f"{key} ", f" {key} "}
        else:
            texts = {key, *_spellings(key)}
            cases = (str.upper, str.title, str.capitalize) if column.exact else ()
            texts |= {case(text) for text in texts for case in cases}
        by_spelling |= dict.fromkeys(sorted(texts), code)
    return by_spelling


def _indicators(g: GraphBuilder, column: Column, missing: Sequence[str]) -> Value:
    """Adds a category's input, and returns its centred one-hot encoding, [rows, categories]."""
    shares, by_spelling = column.shares or {}, _category_indices(column, missing)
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
        keys_strings=list(by_spelling),
        values_int64s=list(by_spelling.values()),
        default_int64=list(shares).index(RARE) if RARE in shares else -1,
    )
    codes = g.reshape(g.slice(codes, [0], [-1]), [-1, 1])
    one_hot = g.cast(g.op("Equal", codes, integers(range(len(shares)))), np.float32)
    centred = g.op("Sub", one_hot, np.array([*shares.values()], np.float32))
    return g.op("Where", g.op("Less", codes, integers(0)), np.float32(0), centred)


def _zero_beyond(g: GraphBuilder, x: Value, limit: float) -> Value:
    """Returns `x` in float32, with 0 in place of NaN and of any magnitude over the limit."""
    near = g.op("LessOrEqual", g.op("Abs", x), np.float64(limit))
    return g.cast(g.op("Where", near, x, _ZERO), np.float32)


def _cosine(g: GraphBuilder, angle: Value) -> Value:
    """Returns the cosine as a sine about its nearer zero: older runtimes lack a float64 `Cos`."""
    first, second = np.float64(np.pi / 2), np.float64(3 * np.pi / 2)
    falling = g.op("Add", g.op("Sub", first, angle), np.cos(first))
    rising = g.op("Add", g.op("Sub", angle, second), np.cos(second))
    return g.op("Sin", g.op("Where", g.op("Less", angle, np.float64(np.pi)), falling, rising))


def _wave(g: GraphBuilder, days: Value, wave: str, mean: float) -> Value:
    """Returns a date's centred periodic feature, such as "year sin"."""
    cycle, function = wave.split()
    length = np.float64(CYCLES[cycle])
    phase = g.op("Mod", days, length, fmod=1)
    phase = g.op("Where", g.op("Less", phase, _ZERO), g.op("Add", phase, length), phase)
    angle = g.op("Div", g.op("Mul", phase, np.float64(2 * np.pi)), length)
    value = g.op("Sin", angle) if function == "sin" else _cosine(g, angle)
    value = g.op("Div", g.op("Round", g.op("Mul", value, np.float64(GRID))), np.float64(GRID))
    return _zero_beyond(g, g.op("Sub", value, np.float64(mean)), np.inf)


def encode_columns(g: GraphBuilder, columns: Sequence[Column], options: Options) -> Value:
    """Adds an input for each used column, and returns the float32 features, [rows, features].

    The `--missing` codes in `options` are encoded as blanks.
    """
    blocks: list[tuple[Value, Sequence[int]]] = []  # Each with its features' indices.
    numbers: list[tuple[Value, int, float, float]] = []
    width = 0
    for column in columns:
        start, width = width, width + len(column.features)
        missing = _missing_codes(column, options)
        if column.shares:
            blocks.append((_indicators(g, column, missing), range(start, width)))
        elif column.is_used:
            x = g.op("Unsqueeze", g.input(column.name, np.float64), integers([1]))
            for code in missing:
                blank = np.float64(_parse_code(code, column, options))  # NaN equals no input.
                x = g.op("Where", g.op("Equal", x, blank), np.float64(np.nan), x)
            x = g.op("Div", x, _SECONDS_A_DAY) if column.kind == "date" else x
            if column.blank is not None:
                x = g.op("Where", g.op("Equal", x, x), x, np.float64(column.blank))
            numbers.append((x, start, column.mean, column.spread))
            for index, (wave, mean) in enumerate((column.waves or {}).items(), start + 1):
                blocks.append((_wave(g, x, wave, mean), [index]))
    if numbers:  # All at once, so that a wide table's graph stays small.
        values, indices, means, spreads = zip(*numbers, strict=True)
        centred = g.op("Sub", g.op("Concat", *values, axis=1), np.array(means, np.float64))
        scaled = g.op("Div", centred, np.array(spreads, np.float64))
        blocks.append((_zero_beyond(g, scaled, MAX_DEVIATIONS), indices))
    filled = [index for _, indices in blocks for index in indices]
    order = np.full(width, len(filled), np.int64)  # Unused columns read the zero padding.
    order[filled] = range(len(filled))
    joined = g.op("Concat", *(block for block, _ in blocks), axis=1)
    return g.op("Gather", g.op("Pad", joined, integers([0, 0, 0, 1])), order, axis=1)
