"""Reads a table's split column, which marks rows for training, validation or testing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Part
from idag_data.errors import InputError, fold, listed
from idag_data.options import EDITION, Options
from idag_data.tables.cells import Cells
from idag_data.tables.names import name_key

T = TypeVar("T")

NUMBERED = {"0": Part.TRAIN, "1": Part.VALIDATION, "2": Part.TEST}
WORDS = {
    **dict.fromkeys(("train", "training", "trn"), Part.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), Part.VALIDATION),
    **dict.fromkeys(("test", "testing", "tst"), Part.TEST),
    **dict.fromkeys(("id val", "id-val"), Part.ID_VALIDATION),
}

_COLUMN_NAMES = ("split", "partition")
_MAX_FOLDS = 10


def _key(text: str) -> str:
    return name_key(text).removesuffix(" set")


def split_columns(cells: Cells, options: Options) -> list[str]:
    """Finds the columns named split or partition, or else those that mostly hold part names."""

    def holds_part_names(name: str) -> bool:
        texts = [text for text in cells.text(name) if text.strip()]
        meanings = {text: WORDS.get(_key(text)) for text in set(texts)}
        known = sum(meanings[text] is not None for text in texts)
        return Part.TRAIN in meanings.values() and 2 * known > len(texts)

    taken = set(map(fold, filter(None, (options.label, *options.ignore))))
    names = [name for name in cells.frame.columns if fold(name) not in taken]
    # A domain column named "split" may hold anything, so it is judged by its cells alone.
    by_name = [
        n for n in names if fold(n) in _COLUMN_NAMES and fold(n) != fold(options.domain or "")
    ]
    return by_name or [n for n in names if not cells.is_all_numbers(n) and holds_part_names(n)]


def table_split_columns(cells: Cells, options: Options, features: Iterable[str] = ()) -> list[str]:
    """Returns the `split_columns` of a table of features, except look-alikes.

    A column of race splits or of means of transport is not a split, nor is one of a model's
    `features`.
    """

    def is_split(name: str) -> bool:
        keys = set(map(_key, set(cells.text(name)))) - {""}
        named = {WORDS[key] for key in keys if key in WORDS}
        if fold(name) not in _COLUMN_NAMES:
            return len(named) > 1 or (len(keys) == 1 and bool(cells.text(name).all()))
        return bool(named) or (1 < len(keys) <= _MAX_FOLDS and all(map(str.isdigit, keys)))

    if options.edition < EDITION:
        return []
    kept = set(map(fold, (*options.keep, *options.categorical, *features)))
    return [n for n in split_columns(cells, options) if fold(n) not in kept and is_split(n)]


def decoded(cells: Cells, column: str, meanings: Mapping[str, T], wanted: str) -> list[T]:
    """Maps a column's cells through `meanings`. An error says that a cell is not `wanted`."""
    texts = cells.text(column := cells.find(column))
    keys = {text: _key(text) for text in set(texts)}
    for line, text in texts.items():
        if keys[text] not in meanings:
            what = repr(text.strip()[:60]) if text.strip() else "the blank"
            raise InputError(
                f"{cells.source}, line {line}: {what} in column {column!r} is not {wanted}."
            )
    return [meanings[keys[text]] for text in texts]


def read_parts(
    cells: Cells, options: Options, notices: list[str], columns: Sequence[str] | None = None
) -> NDArray[np.int8] | None:
    """Returns each row's `Part`, or None without a split. `columns` skips the search for it."""
    or_keep = "" if columns is None else ", or --keep to learn from it"
    if not (columns := split_columns(cells, options) if columns is None else columns):
        return None
    column, *others = columns
    if others:
        raise InputError(
            f"{cells.source} has several splits: {listed(columns)}. Pass --ignore for all but one."
        )
    # Other numbers could be folds, or a flag that says either "trains" or "tests".
    numbered = set(map(_key, set(cells.text(column)))) == set(NUMBERED)
    if numbered:
        notices.append(f"In column {column!r}, 0 is taken as train, 1 as val and 2 as test.")
    wanted = f"train, val or test. Fix it, or pass --ignore '{column}' to do without the split"
    meanings = NUMBERED if numbered else WORDS
    return np.array(decoded(cells, column, meanings, wanted + or_keep), np.int8)
