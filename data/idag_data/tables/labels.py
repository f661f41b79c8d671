"""From the labels and domains that users write to class numbers and targets."""

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Examples, Rows, by_domain
from idag_data.errors import InputError, choose, fold, listed
from idag_data.options import EDITION, Options
from idag_data.tables.giveaways import giveaway_notices
from idag_data.tables.names import (
    BLANKS,
    category_key,
    exact_keys,
    is_code,
    name_key,
    without_zero_decimals,
)

MAX_CLASSES = 5000
MAX_DOMAINS = 10_000
BINARY_CLASSES = ("negative", "positive")

_MOST_NUMBERED_CLASSES = 50
_DASHES = {"-", "--", "–", "—", "."}
_NOT_NEGATIVE = {"unknown", "missing", "not known", "not available", "unlabeled", "unlabelled"}
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class Coded(NamedTuple):
    """Holds each row's index into `names`, or −1 if the row is blank."""

    codes: NDArray[np.int32]
    names: tuple[str, ...]


def _natural(key: str) -> tuple[int, float, str]:
    return (0, float(key), key) if re.fullmatch(r"-?\d+(\.\d+)?", key) else (1, 0.0, key)


def code_names(texts: Iterable[str], exact: Collection[str] = ()) -> Coded:
    """Numbers the texts by their sorted names, each name in its commonest spelling.

    The spellings of a `name_key` that is among the `exact` are different names.
    """
    texts = list(texts)
    keys = {}
    spelling: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        keys[text] = key = category_key(text, exact)
        spelling.setdefault(key, key if name_key(text) in exact else without_zero_decimals(text))
    spelling.pop("", None)
    index = {key: number for number, key in enumerate(sorted(spelling, key=_natural))}
    codes = np.array([index.get(keys[text], -1) for text in texts], np.int32)
    return Coded(codes, tuple(spelling[key] for key in index))


def make_binary(
    labels: Coded, numbers: NDArray[np.floating] | None, positive: tuple[str, ...], strict: bool
) -> Coded:
    rule = re.fullmatch(r"([<>]=?) *(-?\d*\.?\d+)", positive[0].strip())
    if rule and numbers is not None and len(positive) == 1:
        chosen = _COMPARISONS[rule[1]](numbers, float(rule[2]))
        return Coded(np.where(labels.codes < 0, -1, chosen).astype(np.int32), BINARY_CLASSES)
    exact = {key for key, count in Counter(map(name_key, labels.names)).items() if count > 1}
    keys = [category_key(name, exact) for name in labels.names]
    given = [[v] if category_key(v, exact) in keys else v.split(",") for v in positive]
    wanted = {category_key(value, exact): value for values in given for value in values}
    for key, value in wanted.items():
        if strict and key not in keys:
            choose(value, labels.names, "label in --positive")
    chosen = np.isin(labels.codes, [number for number, key in enumerate(keys) if key in wanted])
    return Coded(np.where(labels.codes < 0, -1, chosen).astype(np.int32), BINARY_CLASSES)


def looks_continuous(numbers: NDArray[np.floating] | None) -> bool:
    """Tests whether labels are a quantity: fractions, or too many different numbers for classes."""
    if numbers is None:
        return False
    values = np.unique(numbers[~np.isnan(numbers)])
    return len(values) > _MOST_NUMBERED_CLASSES or (len(values) > 2 and bool(np.any(values % 1)))


def unknown_labels(labels: Iterable[str], options: Options) -> set[str]:
    """Finds the labels that stand for "not known", such as NA, or −1 beside classes 0, 1, 2, …."""
    if options.edition < EDITION or fold(options.label or "y") in map(fold, options.keep):
        return set()
    keys = {text: name_key(text) for text in set(labels) if text.strip() != "Na"}  # Sodium.
    names = set(keys.values()) - BLANKS
    doubtful = set() if any("+" in name for name in names) else _DASHES
    doubtful = doubtful | _NOT_NEGATIVE if options.positive else doubtful
    unknown = BLANKS | (doubtful if len(names - doubtful) > 1 else set())
    numbered = names - unknown - {"-1"}
    is_counted = len(numbered) >= 3 and numbered == set(map(str, range(len(numbered))))
    is_quantity = len(names) > _MOST_NUMBERED_CLASSES and options.task != "classification"
    if is_counted and not (is_quantity or options.task == "regression"):
        unknown |= {"-1"}
    unknown -= {name_key(value) for values in options.positive for value in values.split(",")}
    return {text for text, key in keys.items() if key and key in unknown}


def _exact_labels(
    labels: Sequence[str], domains: Sequence[str], options: Options, training: bool, is_number: bool
) -> frozenset[str]:
    if options.edition < EDITION:
        return frozenset()
    if not (training or options.positive):  # The model's own classes settle which are one.
        return frozenset(
            key for key in map(name_key, set(labels)) if is_code(key) and not is_number
        )
    return exact_keys(labels, None if is_number else domains)


def _check_limits(classes: int, domains: int) -> None:
    if classes > MAX_CLASSES:
        raise InputError(
            f"There are {classes:,} classes, and the limit is {MAX_CLASSES:,}. If the label is a "
            "quantity, pass --task regression. Otherwise merge classes, or pick some with "
            "--positive."
        )
    if domains > MAX_DOMAINS:
        raise InputError(
            f"There are {domains:,} domains, and the limit is {MAX_DOMAINS:,}. Give --domain a "
            "column that groups them, such as their region, or leave --domain out."
        )


def labelled(
    x: Rows,
    labels: Iterable[str],
    domains: Iterable[str],
    options: Options,
    *,
    numbers: NDArray[np.floating] | None = None,
    parts: NDArray[np.int8] | None = None,
    notices: Iterable[str] = (),
    training: bool = True,
    columns: pd.DataFrame | None = None,
    exact: Collection[str] = (),
    exact_domains: Collection[str] = (),
) -> Dataset:
    """Joins inputs to their labels and domains, leaving out rows where either is blank or unknown.

    `numbers` are the labels as numbers, if that is what they are. Data that is not for `training`
    may lack some of the `positive` values. Any of a table's `columns` that gives the label away is
    named. `exact` holds the `name_key`s of labels whose spellings are different classes.
    """
    notes, labels, domains = list(notices), list(labels), list(domains)
    if options.positive and options.task == "regression":
        raise InputError("--positive makes two classes, so it cannot go with --task regression.")
    if unknown := unknown_labels(labels, options):
        labels = ["" if text in unknown else text for text in labels]
    exact = {*exact, *_exact_labels(labels, domains, options, training, numbers is not None)}
    coded = code_names(labels, exact)
    exact_domains = {*exact_domains, *(exact_keys(domains) if options.edition == EDITION else ())}
    domain = code_names(domains, exact_domains)
    y: NDArray[Any]
    if options.positive:
        y, classes = make_binary(coded, numbers, options.positive, strict=training)
    elif options.task == "regression" or (not options.task and looks_continuous(numbers)):
        if numbers is None:
            raise InputError("--task regression needs labels that are numbers.")
        if not options.task:
            notes.append("The label is taken as a number to regress on; --task can say otherwise.")
        y, classes = numbers, ()
    else:
        y, classes = coded
    _check_limits(len(classes), len(domain.names))
    for what, blank in (("label", coded.codes < 0), ("domain", domain.codes < 0)):
        if blank.any():
            notes.append(f"Left out {blank.sum():,} of {len(blank):,} rows, which have no {what}.")
    if unknown:
        notes.append(
            f"These labels were taken as unknown: {listed(sorted(unknown))}. If they are classes, "
            f"pass --keep '{options.label or 'y'}'."
        )
    dealt = np.where(coded.codes < 0, -1, domain.codes)
    if training and columns is not None:
        notes += giveaway_notices(columns[dealt >= 0], y[dealt >= 0])
    examples = Examples(x, y, parts=parts)
    return Dataset(by_domain(examples, dealt, domain.names), classes, tuple(notes))
