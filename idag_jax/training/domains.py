"""Decides which position on the domain axis each value of a `domain` column gets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from idag_jax.core.contract import Batch
from idag_jax.training import hosts
from idag_jax.training.loaders import as_batch

Domain = int | str
Domains = tuple[Domain, ...]

_MOST_BATCHES_AHEAD = 100
_MOST_BYTES_AHEAD = 2**28
_ADVICE = "Give fit all the training domains, as in domains=[0, 1, 2] or domains=['art', 'photo']."


def _domain(value: Any) -> Domain:
    if isinstance(value, bytes | str):
        return value.decode() if isinstance(value, bytes) else str(value)
    if not float(value).is_integer():
        raise ValueError(f"A domain must be an integer or a name, not {value}.")
    return int(value)


def listed_domains(values: Sequence[Any]) -> Domains:
    """Checks the domains that a user lists."""
    domains = tuple(map(_domain, [values] if isinstance(values, str) else values))
    if not domains or len(set(domains)) < len(domains):
        raise ValueError(f"domains must list each training domain once, but is {list(domains)}.")
    return domains


def _column(batch: Batch) -> tuple[NDArray[np.intp], list[Domain]]:
    """Returns the rows that are not masked, and their domains. Without a column, all are 0."""
    count = len(jax.tree.leaves(batch["x"])[0])
    column = np.ravel(np.asarray(batch["domain"])) if "domain" in batch else np.zeros(count, int)
    if len(column) != count:
        raise ValueError(f"A batch has {count} rows, but {len(column)} values in its domain.")
    rows = np.flatnonzero(np.asarray(batch["mask"])) if "mask" in batch else np.arange(count)
    return rows, [_domain(value) for value in column[rows].tolist()]


def rows_by_domain(batch: Batch, domains: Domains) -> list[NDArray[np.intp]]:
    """Lists each domain's rows in a flat batch."""
    rows, column = _column(batch)
    if unknown := set(column).difference(domains):
        raise ValueError(
            f"A batch has the domain {min(unknown, key=str)!r}, which is not among those that "
            f"training began with, {list(domains)}. {_ADVICE}"
        )
    position = {domain: index for index, domain in enumerate(domains)}
    positions = np.array([position[domain] for domain in column], int)
    return [rows[positions == index] for index in range(len(domains))]


def find_domains(items: Iterator[Any], count: int | None) -> tuple[Domains, Iterator[Any]]:
    """Reads flat batches ahead for their domains, and stops early if it has `count` of them.

    Returns the sorted domains of all processes, and an iterator that still has every batch.
    """
    ahead, size, seen = [], 0, set[Domain]()
    for batch in map(as_batch, itertools.islice(items, _MOST_BATCHES_AHEAD)):
        ahead.append(batch)
        seen.update(_column(batch)[1])
        size += sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
        if size > _MOST_BYTES_AHEAD or (count and len(seen) >= count):
            break
    seen = seen.union(*hosts.all_gather(seen))
    if count and seen <= set(range(count)):
        seen = set(range(count))
    domains = tuple(sorted(seen, key=lambda domain: (isinstance(domain, str), domain)))
    if count not in (None, len(domains)):
        raise ValueError(
            f"There should be {count} domains, but the first {len(ahead)} batches have "
            f"{len(domains)}: {list(domains)}. {_ADVICE}"
        )
    return domains, itertools.chain(ahead, items)
