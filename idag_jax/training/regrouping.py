"""Regroups flat batches, [rows, ...] with a `domain` column, as [batch, domain, ...]."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from idag_jax.core.contract import Batch
from idag_jax.training import hosts
from idag_jax.training.domains import Domains, rows_by_domain

_SMALL_SIZES = (8, 16, 32)


def has_domain_axis(batch: Batch) -> bool:
    """Tests whether the shapes of `x` and `y` agree with [batch, domain, ...]."""
    rows, inputs = batch["y"].shape[:2], jax.tree.leaves(batch["x"])
    return len(rows) == 2 and all(leaf.shape[:2] == rows for leaf in inputs)


def is_flat(batch: Batch) -> bool:
    """Tests whether a training batch is [rows, ...]. Its labels may be a column, [rows, 1]."""
    if "x" not in batch or getattr(batch.get("y"), "shape", (0, 0))[1:] not in ((), (1,)):
        return False
    is_table = getattr(batch["x"], "ndim", None) == 2
    return np.ndim(batch.get("domain", 0)) == 1 or is_table or not has_domain_axis(batch)


def padded_size(counts: list[int], multiple_of: int) -> int:
    """Chooses the length of the batch axis for domains with these numbers of rows.

    Equal counts need no padding. Others round up to 8, 16, 32, 48, 64, 96, 128, …, so that few
    shapes are compiled. Earlier batches play no part, so a resumed run pads as a whole one does.
    """
    most = max(counts)
    if not most or min(counts) < most:
        larger = (size << doublings for doublings in itertools.count() for size in (48, 64))
        most = next(size for size in itertools.chain(_SMALL_SIZES, larger) if size >= most)
    return -(-most // multiple_of) * multiple_of


def _regroup(batch: Batch, groups: list[NDArray[np.intp]], size: int) -> Batch:
    """Puts each domain's rows in its column. Padding repeats real rows, and is masked."""
    mask = np.arange(size)[:, None] < np.array([len(rows) for rows in groups])
    real = np.concatenate(groups)
    index = np.resize(np.sort(real), mask.shape)
    index.T[mask.T] = real
    count = len(batch["y"])

    def gathered(path: Any, leaf: Any) -> Any:
        if leaf.shape[:1] != (count,):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(f"A batch has {count} labels, but its {name} has shape {leaf.shape}.")
        return np.asarray(leaf)[index]

    columns = {name: value for name, value in batch.items() if name not in ("domain", "mask")}
    return jax.tree.map_with_path(gathered, columns | {"y": np.ravel(batch["y"])}) | {"mask": mask}


def regrouped(batches: Iterable[Batch], domains: Domains, multiple_of: int) -> Iterator[Batch]:
    """Regroups this process's batches, whatever the other processes have."""
    for batch in batches:
        groups = rows_by_domain(batch, domains)
        yield _regroup(batch, groups, padded_size(list(map(len, groups)), multiple_of))


def regrouped_in_step(
    batches: Iterable[Batch], domains: Domains, multiple_of: int, spare: Batch
) -> Iterator[Batch]:
    """Regroups batches to shapes on which all processes agree, as a training step needs.

    A process whose batches end before the others' goes on with the `spare` batch, all masked.
    """
    stream, batch, groups = iter(batches), spare, list[NDArray[np.intp]]()

    def read_counts() -> list[int]:
        nonlocal batch, groups
        if (following := next(stream, None)) is None:
            batch, groups = spare, [np.arange(0)] * len(domains)
            return []
        batch, groups = following, rows_by_domain(following, domains)
        return list(map(len, groups))

    while counts := list(itertools.chain(*hosts.gather_results(read_counts))):
        yield _regroup(batch, groups, padded_size(counts, multiple_of))
