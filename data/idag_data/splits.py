"""Which examples train, which select, and which test."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from idag_data.dataset import Dataset, Examples
from idag_data.errors import InputError, choose


@dataclass(frozen=True)
class Split:
    """Each part maps a domain's name to its examples."""

    train: dict[str, Examples]
    validation: dict[str, Examples]
    test: dict[str, Examples]

    def map(self, function: Callable[[Examples], Examples]) -> "Split":
        parts = (self.train, self.validation, self.test)
        return Split(*({name: function(each) for name, each in part.items()} for part in parts))


def _hold_out(name: str, examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """Takes evenly spaced rows from a shuffle sorted by label, so every class gives its share."""
    rng = np.random.default_rng([seed, zlib.crc32((examples.twins or name).encode())])
    order = np.lexsort((rng.random(len(examples)), examples.y))
    count = min(max(round(share * len(examples)), 1), len(examples) - 1)
    if not count:
        raise InputError(f"Domain {name!r} needs at least 2 examples: to train and to validate.")
    held = np.zeros(len(examples), bool)
    held[order[((np.arange(count) + rng.random()) * len(examples) / count).astype(int)]] = True
    return examples.take(np.flatnonzero(~held)), examples.take(np.flatnonzero(held))


def split(
    dataset: Dataset,
    *,
    test_domain: str | None = None,
    train_domains: Sequence[str] = (),
    validation_share: float = 0.2,
    seed: int = 0,
) -> Split:
    """Holds out part of each training domain for validation, and all of the test domain.

    Without `train_domains`, every domain but the test domain trains. A domain's split depends on
    the seed and on that domain alone. Views that have the test domain's look are dropped.
    """
    if not 0 < validation_share < 1:
        raise InputError(f"validation_share must be between 0 and 1, not {validation_share}.")
    tested = [] if test_domain is None else [choose(test_domain, dataset.domains, "domain")]
    asked = {choose(name, dataset.domains, "domain") for name in train_domains}
    if asked & set(tested):
        raise InputError(f"Domain {tested[0]!r} cannot be both a training and the test domain.")
    result = Split({}, {}, {name: dataset.domains[name] for name in tested})
    for name, examples in dataset.domains.items():
        if name in tested or (asked and name not in asked):
            continue
        views = {look: view for look, view in examples.views.items() if look not in tested}
        result.train[name], result.validation[name] = _hold_out(
            name, dataclasses.replace(examples, views=views), validation_share, seed
        )
    if not result.train:
        raise InputError(f"{tested[0]!r} is the only domain, so holding it out leaves no training.")
    return result
