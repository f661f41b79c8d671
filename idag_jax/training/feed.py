"""Turns whatever `fit` was given into streams of [batch, domain, ...] batches."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from idag_jax.core.contract import Batch
from idag_jax.training.domains import Domains, find_domains, listed_domains
from idag_jax.training.loaders import as_batch, iterate, peek, without_names
from idag_jax.training.regrouping import is_flat, regrouped, regrouped_in_step

Batches = Callable[[int], Iterable[Any]] | Iterable[Any]
"""A loader, or a function from the first step to one."""

FullPass = Callable[[], Iterable[Any]] | Iterable[Any]
"""A loader that can be read many times, or a function that gives one."""

_STAND_IN_BATCHES = 200


def with_stand_in_pass(batches: Batches) -> tuple[Batches, FullPass]:
    """Returns the batches, and a pass over the first of them, or over all of a list."""
    if callable(batches):
        return batches, lambda: itertools.islice(iterate(batches(0)), _STAND_IN_BATCHES)
    rest = iterate(batches)
    first = list(
        itertools.islice(rest, None if isinstance(batches, Sequence) else _STAND_IN_BATCHES)
    )
    return itertools.chain(first, rest), first


class Feed:
    """Reads a run's loaders, and gives each domain one position in all of their flat batches.

    Attributes:
        domains: The values of the `domain` column in the order of the domain axis, once known.
    """

    def __init__(
        self, given: int | Sequence[Any] | None, saved: Domains | None, devices: int
    ) -> None:
        """Takes the user's domains or their number, a checkpoint's, and the local device count."""
        self._devices = devices
        self._count = given if isinstance(given, int) else None
        listed = None if given is None or isinstance(given, int) else listed_domains(given)
        if saved and (listed not in (None, saved) or self._count not in (None, len(saved))):
            raise ValueError(
                f"Training began with the domains {list(saved)}, so it cannot go on with {given}."
            )
        self.domains = saved or listed

    def _with_domains(self, first: Batch | None, items: Iterator[Any]) -> Iterator[Any]:
        """Finds the domains if they are needed and not yet known. No item is used up."""
        if self.domains or first is None or not is_flat(first):
            return items
        if "domain" not in first and self._count is None:
            warnings.warn(
                "The batches have no `domain`, so all examples count as one domain. Add that "
                "column, or pass domains=1 if this is meant.",
                stacklevel=5,
            )
        self.domains, items = find_domains(items, self._count if "domain" in first else 1)
        return items

    def _batches(self, first: Batch | None, items: Iterator[Any], in_step: bool) -> Iterator[Batch]:
        """Converts the items, and regroups them if their loader's `first` batch is flat."""
        if first is None or not is_flat(first):
            return map(without_names, map(as_batch, items))
        assert self.domains
        if "domain" not in first and (count := self._count or len(self.domains)) > 1:
            raise ValueError(
                f"There should be {count} domains, but the batches are flat and have no `domain`."
            )
        if in_step:
            return regrouped_in_step(map(as_batch, items), self.domains, self._devices, first)
        return regrouped(map(as_batch, items), self.domains, self._devices)

    def training(
        self, batches: Batches, step: int, used: int
    ) -> tuple[Batch | None, Iterator[Batch]]:
        """Returns a batch to build the state from, if there is any, and the batches from `step` on.

        An iterable is wound forward past the `used` batches.
        """
        first, items = peek(iterate(batches(step) if callable(batches) else batches))
        if first is None and step and callable(batches):
            first, _ = peek(iterate(batches(0)))
        items = self._with_domains(first, items)
        rest = items if callable(batches) else itertools.islice(items, used, None)
        following, stream = peek(self._batches(first, rest, in_step=True))
        if following is None and first is not None:  # Training is over, but a state needs shapes.
            following = next(self._batches(first, iter([first]), in_step=False))
        if following is not None and np.ndim(following.get("y", 0)) > 1:
            self._count = following["y"].shape[1]  # A flat pass must have as many domains.
        return following, stream

    def passes(self, loader: FullPass, in_step: bool = False) -> Callable[[], Iterator[Batch]]:
        """Returns a function that starts a pass. `in_step` is for batches that processes share."""
        if isinstance(loader, Iterator):
            raise ValueError(
                "full_pass is read many times, so it cannot be an iterator or a generator. Give "
                "the loader itself, a list, or a function that starts a pass."
            )

        def start() -> Iterator[Batch]:
            first, items = peek(iterate(loader() if callable(loader) else loader))
            return self._batches(first, self._with_domains(first, items), in_step)

        return start
