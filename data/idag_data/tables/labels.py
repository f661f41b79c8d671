"""Turns labels and domains, as users write them, into class numbers and targets."""

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Examples, Rows, by_domain
from idag_data.errors import InputError, choose, fold, listed
from idag_data.options import EDITION, Options
from idag_data.tables.checks import leakage_notices
from idag_data.tables.formats import TableRows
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

_MAX_NUMERIC_CLASSES = 50
_DASHES = {"-", "--", "–", "—", "."}
_WORDS_FOR_UNKNOWN = {"unknown", "missing", "not known", "not available", "unlabeled", "unlabelled"}
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class Coded(NamedTuple):
    """Holds each row's index into `names`, or −1 if the row is blank."""

    codes: NDArray[np.int32]
    names: tuple[str, ...]


def _numbers_first(key: str) -> tuple[int, float, str]:
    return (0, float(key), key) if re.fullmatch(r"-?\d+(\.\d+)?", key) else (1, 0.0, key)


def code_names(texts: Iterable[str], exact: Collection[str] = ()) -> Coded:
    """Encodes texts as indices into their sorted names, each in its commonest spelling.

    The spellings of a `name_key` in `exact` count as different names.
    """
    texts = list(texts)
    keys = {}
    spelling: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        keys[text] = key = category_key(text, exact)
        spelling.setdefault(key, key if name_key(text) in exact else without_zero_decimals(text))
    spelling.pop("", None)
    index = {key: number for number, key in enumerate(sorted(spelling, key=_numbers_first))}
    codes = np.array([index.get(keys[text], -1) for text in texts], np.int32)
    return Coded(codes, tuple(spelling[key] for key in index))


def make_binary(
    labels: Coded, numbers: NDArray[np.floating] | None, positive: tuple[str, ...], strict: bool
) -> Coded:
    """Applies `--positive`. If `strict`, each positive value must occur among the labels."""
    rule = re.fullmatch(r"([<>]=?) *(-?\d*\.?\d+)", positive[0].strip())
    if rule and numbers is not None and len(positive) == 1:
        is_positive = _COMPARISONS[rule[1]](numbers, float(rule[2]))
        return Coded(np.where(labels.codes < 0, -1, is_positive).astype(np.int32), BINARY_CLASSES)
    exact = {key for key, count in Counter(map(name_key, labels.names)).items() if count > 1}
    keys = [category_key(name, exact) for name in labels.names]
    value_lists = [[v] if category_key(v, exact) in keys else v.split(",") for v in positive]
    wanted = {category_key(value, exact): value for values in value_lists for value in values}
    for key, value in wanted.items():
        if strict and key not in keys:
            choose(value, labels.names, "label in --positive")
    is_positive = np.isin(labels.codes, [index for index, key in enumerate(keys) if key in wanted])
    return Coded(np.where(labels.codes < 0, -1, is_positive).astype(np.int32), BINARY_CLASSES)


def looks_continuous(numbers: NDArray[np.floating] | None) -> bool:
    """Tests whether labels are a quantity: fractions, or too many different numbers for classes."""
    if numbers is None:
        return False
    values = np.unique(numbers[~np.isnan(numbers)])
    return len(values) > _MAX_NUMERIC_CLASSES or (len(values) > 2 and bool(np.any(values % 1)))


def unknown_labels(labels: Iterable[str], options: Options) -> set[str]:
    """Finds the labels that stand for "not known", such as NA, or −1 beside classes 0, 1, 2, …."""
    if options.edition < EDITION or fold(options.label or "y") in map(fold, options.keep):
        return set()
    keys = {text: name_key(text) for text in set(labels) if text.strip() != "Na"}  # Sodium.
    names = set(keys.values()) - BLANKS
    doubtful = set() if any("+" in name for name in names) else _DASHES
    doubtful = doubtful | _WORDS_FOR_UNKNOWN if options.positive else doubtful
    unknown = BLANKS | (doubtful if len(names - doubtful) > 1 else set())
    numbered = names - unknown - {"-1"}
    is_consecutive = len(numbered) >= 3 and numbered == set(map(str, range(len(numbered))))
    is_quantity = len(names) > _MAX_NUMERIC_CLASSES and options.task != "classification"
    if is_consecutive and not (is_quantity or options.task == "regression"):
        unknown |= {"-1"}
    unknown -= {name_key(value) for values in options.positive for value in values.split(",")}
    return {text for text, key in keys.items() if key and key in unknown}


def _exact_labels(
    labels: Sequence[str], domains: Sequence[str], options: Options, training: bool, is_number: bool
) -> frozenset[str]:
    """Returns the `name_key`s of the labels whose spellings are different classes."""
    if options.edition < EDITION:
        return frozenset()
    if not (training or options.positive):  # The model's classes decide which to merge.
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


def build_dataset(
    x: Rows,
    labels: Iterable[str],
    domains: Iterable[str],
    options: Options,
    training: bool,
    notices: Iterable[str] = (),
    numbers: NDArray[np.floating] | None = None,
    parts: NDArray[np.int8] | None = None,
    exact: Collection[str] = (),
    exact_domains: Collection[str] = (),
) -> Dataset:
    """Joins inputs to their labels and domains, leaving out rows where either is unknown.

    `numbers` holds the labels as numbers, if they are numeric. Data that is not for `training` may
    lack some of the `positive` values. `exact` and `exact_domains` hold the `name_key`s whose
    spellings are different classes or domains. Table columns that leak the label get a notice.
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
    row_domains = np.where(coded.codes < 0, -1, domain.codes)
    if training and isinstance(x, TableRows):
        notes += leakage_notices(x.frame[row_domains >= 0], y[row_domains >= 0])
    examples = Examples(x, y, parts=parts)
    return Dataset(by_domain(examples, row_domains, domain.names), classes, tuple(notes))
