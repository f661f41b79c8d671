"""Splits a data set into training, validation and test examples."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Examples, Part, in_parts, without_views
from idag_data.errors import InputError, choose, listed
from idag_data.images.files import ImageFiles, fit_ranges
from idag_data.pipeline.copies import copies_of


@dataclass(frozen=True)
class Split:
    """Holds the training, validation and test examples, each by the name of its domain.

    Attributes:
        train: The examples to train on.
        validation: The examples to select a model on: held out of the training domains, or those
            that the data marks for it.
        test: The whole test domain, or without one the examples that the data marks for testing.
        notices: Sentences about the examples that were left out as copies of test examples.

    Example:
        >>> parts = idag_data.split(idag_data.load(patients, label="ill", domain="site"))
        >>> len(parts.map(lambda examples: examples.take(slice(10))).train["a"])
        10
    """

    train: dict[str, Examples]
    validation: dict[str, Examples]
    test: dict[str, Examples]
    notices: tuple[str, ...] = ()

    def map(self, function: Callable[[Examples], Examples]) -> "Split":
        """Returns a split with `function` applied to every domain of every part."""
        parts = (self.train, self.validation, self.test)
        train, validation, test = ({n: function(domain) for n, domain in p.items()} for p in parts)
        return Split(train, validation, test, self.notices)


def validation_mask(name: str, examples: Examples, share: float, seed: int) -> NDArray[np.bool_]:
    """Returns a mask of the validation rows, stratified by label.

    They are evenly spaced in a shuffle that is sorted by label, so every class gives its share.
    """
    rng = np.random.default_rng([seed, zlib.crc32((examples.twins or name).encode())])
    order = np.lexsort((rng.random(len(examples)), examples.y))
    count = min(max(round(share * len(examples)), int(share > 0)), len(examples) - 1)
    held = np.zeros(len(examples), bool)
    held[order[((np.arange(count) + rng.random()) * len(examples) / count).astype(int)]] = True
    return held


def _domains_with(domains: Mapping[str, Examples], part: Part) -> list[str]:
    """Lists the domains with examples of a part. Without a given split, all can train."""
    return [
        name
        for name, domain in domains.items()
        if (part == Part.TRAIN if domain.parts is None else (domain.parts == part).any())
    ]


def selection_domains(validation: Mapping[str, Examples]) -> list[str]:
    """Lists the validation domains whose scores select a model."""
    return _domains_with(validation, Part.VALIDATION) or list(validation)


def domain_roles(
    dataset: Dataset, test_domain: str | None, train_domains: Sequence[str]
) -> tuple[list[str], str | None]:
    """Returns the names of the training domains and the test domain, as the data spells them.

    If the data's own split tests on one whole domain, that is the test domain by default.
    """
    tested = None if test_domain is None else choose(test_domain, dataset.domains, "domain")
    if tested is None and len(marked := _domains_with(dataset.domains, Part.TEST)) == 1:
        tested = marked[0] if np.all(dataset.domains[marked[0]].parts == Part.TEST) else None
    if not (trainable := _domains_with(dataset.domains, Part.TRAIN)):
        raise InputError("The data's split marks no example for training.")
    chosen = {choose(name, dataset.domains, "domain") for name in train_domains}
    if tested in chosen:
        raise InputError(f"Domain {tested!r} cannot be both a training and the test domain.")
    if unmarked := sorted(chosen.difference(trainable)):
        raise InputError(f"The data's split marks no example of {listed(unmarked)} for training.")
    trained = [name for name in trainable if name != tested and (name in chosen or not chosen)]
    if not trained:
        only = "only domain" if len(dataset.domains) == 1 else "only domain that can train"
        raise InputError(f"{tested!r} is the {only}, so holding it out leaves no training.")
    return trained, tested


def _without_copies(parts: Split) -> Split:
    """Removes the copies of test examples from training and validation, with a notice."""
    kept = Split({}, {}, parts.test)
    sides = (kept.train, parts.train), (kept.validation, parts.validation)
    domains = [(new, name, examples) for new, old in sides for name, examples in old.items()]
    flags = copies_of(list(parts.test.values()), [examples for *_, examples in domains])
    counts, such_as = Counter[str](), ""
    for (new, name, examples), is_copy in zip(domains, flags, strict=True):
        if not is_copy.all():
            new[name] = examples.take(np.flatnonzero(~is_copy)) if is_copy.any() else examples
        if is_copy.any():
            counts[name] += int(is_copy.sum())
            if isinstance(examples.x, ImageFiles):
                such_as = such_as or f", such as {examples.x.paths[is_copy][0]}"
    if not kept.train:
        raise InputError(
            f"Every training example is a copy of a test example in {listed(parts.test)}, which "
            "leaves nothing to train on."
        )
    where = listed(f"{count:,} of {name}" for name, count in counts.items())
    notice = f"Left out {counts.total():,} copies of test examples ({where}){such_as}."
    if emptied := [name for name in parts.train if name not in kept.train]:
        notice += f" Nothing is left to train on in {listed(emptied)}."
    return replace(kept, notices=(notice,)) if counts else parts


def _with_training_ranges(parts: Split) -> Split:
    """Fits black and white on the training image files, and applies them to all files."""
    if not (files := [d.x for d in parts.train.values() if isinstance(d.x, ImageFiles)]):
        return parts
    ranges = fit_ranges(files)

    def read(x: Any) -> Any:
        return x.read_with(ranges) if isinstance(x, ImageFiles) else x

    return parts.map(
        lambda d: replace(d, x=read(d.x), views={name: read(v) for name, v in d.views.items()})
    )


def split(
    dataset: Dataset,
    *,
    test_domain: str | None = None,
    train_domains: Sequence[str] = (),
    validation_share: float = 0.2,
    seed: int = 0,
) -> Split:
    """Holds out part of each training domain for validation, and all of the test domain.

    Every class gives its share to validation. A domain's split depends on the seed and on that
    domain alone. Views in the test domain's style are dropped.

    Data that comes with a split keeps it. Its training examples are held out only if it has none
    for validation. With a `test_domain`, the other domains' test examples are not used.

    Copies of test examples neither train nor validate, unless chance explains them or the data set
    `keeps_copies`. Image files of more than 8 bits take their range from the training examples.

    Args:
        dataset: The result of `load`.
        test_domain: The domain to test on, or None for no test but the data's own.
        train_domains: The domains to train on. By default, all but the test domain.
        validation_share: The share of each training domain to hold out, from 0 to below 1. A
            domain of one example has no validation part.
        seed: The seed of the shuffle.

    Returns:
        A `Split`.

    Example:
        >>> dataset = idag_data.load(patients, label="ill", domain="site")
        >>> parts = idag_data.split(dataset, test_domain="c")
        >>> sorted(parts.train), sorted(parts.test)
        (['a', 'b'], ['c'])
    """
    if not 0 <= validation_share < 1:
        raise InputError(f"validation_share must be between 0 and 1, not {validation_share}.")
    trained, tested = domain_roles(dataset, test_domain, train_domains)
    domains = dataset.domains if tested is None else without_views(dataset.domains, tested)
    test = in_parts(domains, Part.TEST) if tested is None else {tested: dataset.domains[tested]}
    unused = {tested, *_domains_with(dataset.domains, Part.TRAIN)}.difference(trained)
    used = {name: domain for name, domain in domains.items() if name not in unused}
    given_validation = in_parts(used, Part.VALIDATION, Part.ID_VALIDATION)
    train = in_parts(used, Part.TRAIN)
    result = Split({}, dict(given_validation), test)
    for name in trained:
        examples = train.get(name, domains[name])
        held = validation_mask(name, examples, 0 if given_validation else validation_share, seed)
        result.train[name] = examples.take(np.flatnonzero(~held))
        if held.any():
            result.validation[name] = examples.take(np.flatnonzero(held))
    if result.test and not dataset.keeps_copies:
        result = _without_copies(result)
    return _with_training_ranges(result)
