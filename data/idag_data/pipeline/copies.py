"""Finds the training examples that are copies of test examples."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.dataset import Examples, Rows
from idag_data.images.files import ImageFiles
from idag_data.pipeline.nested import NestedRows, leaves
from idag_data.tables.formats import TableRows

_MAX_TABLE_WIDTH = 128  # An array with longer rows never matches by chance.
_COMMON_COUNT = 3  # What occurs this often is a common value, such as a blank frame, not a copy.
_RARE_SHARE = 0.05
_MAX_CHANCE_SHARE = 0.1  # Of the matches that are taken for copies.
_SIGNIFICANCE = 0.01


def _arrays(x: Rows) -> list[NDArray[Any]]:
    """Lists the input's arrays, each as [rows, values]."""
    arrays = leaves(x.tree) if isinstance(x, NestedRows) else [x]
    return [np.asarray(array).reshape(len(x), -1) for array in arrays]


def _columns(x: Rows) -> pd.DataFrame | None:
    """Returns the columns of a table or of an array with short rows, and None for images."""
    if isinstance(x, TableRows):
        return x.frame
    if isinstance(x, ImageFiles) or sum(a.size for a in _arrays(x[:1])) > _MAX_TABLE_WIDTH:
        return None
    return pd.concat(map(pd.DataFrame, _arrays(x)), axis=1, ignore_index=True)


def _keys(parts: Sequence[Examples]) -> NDArray[Any]:
    """Returns a key for each example, equal for copies. A table row's includes its label."""
    inputs: list[Any] = [part.x for part in parts]
    if isinstance(inputs[0], ImageFiles):
        return np.concatenate([x.pixel_digests for x in inputs])
    if isinstance(inputs[0], TableRows):
        features = pd.util.hash_pandas_object(pd.concat(x.frame for x in inputs), index=False)
        return features.to_numpy() ^ pd.util.hash_array(np.concatenate([e.y for e in parts]))
    rows = (row for x in inputs for row in zip(*_arrays(x), strict=True))
    return np.array([hashlib.sha256(b"".join(map(np.ndarray.tobytes, r))).digest() for r in rows])


def _probabilities(frame: pd.DataFrame) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    """Returns each row's probability under independent columns, and that of its rare values.

    Columns that group the rows alike, such as a town and its postcode, count once.
    """
    joint, rare, seen = np.ones(len(frame)), np.ones(len(frame)), set()
    for _, column in frame.items():
        codes, values = pd.factorize(column, use_na_sentinel=False)
        grouping = hashlib.sha256(codes.tobytes()).digest()
        if grouping not in seen or 2 * len(values) > len(frame):
            shares = np.bincount(codes)[codes] / len(frame)
            joint *= shares
            rare *= np.where(shares < _RARE_SHARE, shares, 1)
        seen.add(grouping)
    return joint, rare


def _significant_matches(
    frame: pd.DataFrame, keys: NDArray[np.intp], counts: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Returns the keys of the test rows whose match in training is not explained by chance.

    `frame` and `keys` have the training rows first, and `counts` counts those rows by key. The
    distinct test rows are ranked by their chance of a match, and the longest run of unlikely ones
    is taken in which chance would give at most a tenth of the matches. Discrete columns may depend
    on one another, so rows made of them match at least as often as training's own rows do.
    """
    from scipy.special import gammainc  # Slow to import, and most data has no match.

    trained = int(counts.sum())
    tested, first = np.unique(keys[trained:], return_index=True)
    joint, rare = (trained * p[trained + first] for p in _probabilities(frame))
    repeating = np.where(counts[tested] >= _COMMON_COUNT, 1, counts[counts > 1].sum() / trained)
    chance = np.maximum(-np.expm1(-joint), np.where(rare < _SIGNIFICANCE, 0, repeating))
    order = np.argsort(chance, kind="stable")
    order = order[chance[order] < 0.5]
    matches, expected = np.cumsum(counts[tested[order]] > 0), np.cumsum(chance[order])
    unlikely = gammainc(np.maximum(matches, 1), expected) < _SIGNIFICANCE  # Poisson's upper tail.
    passing = np.flatnonzero(unlikely & (expected <= _MAX_CHANCE_SHARE * matches))
    return tested[order[: passing[-1] + 1 if len(passing) else 0]]


def copies_of(test: Sequence[Examples], training: Sequence[Examples]) -> list[NDArray[np.bool_]]:
    """Flags, in each part of `training`, the copies of test examples that chance does not explain.

    Pictures are compared by their pixels, whatever their files' names, formats and metadata.
    """
    parts, ends = [*training, *test], np.cumsum([len(part) for part in training])
    keys, distinct = pd.factorize(_keys(parts))
    trained, tested = (np.bincount(k, minlength=len(distinct)) for k in np.split(keys, ends[-1:]))
    copied = np.flatnonzero((trained > 0) & (tested > 0))
    if len(copied) and _columns(parts[0].x[:1]) is None:
        copied = copied[np.minimum(trained, tested)[copied] < _COMMON_COUNT]
    elif len(copied):
        frame = pd.concat([_columns(part.x) for part in parts], ignore_index=True)
        copied = _significant_matches(frame, keys, trained)
    return np.split(np.isin(keys[: ends[-1]], copied), ends[:-1])
