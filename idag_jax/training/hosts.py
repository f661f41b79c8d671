"""Communication between the processes of a `jax.distributed` job. One process needs none.

Every process must make the same calls in the same order.
"""

import hashlib
import pickle
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_SECONDS_TO_APPEAR = 10.0  # A network file system may be slow to show a new file.


class HostsDifferError(ValueError):
    """Raised in every process when they do not all hold the same data or settings."""


def is_first() -> bool:
    return jax.process_index() == 0


def own_rows(count: int) -> slice:
    """Returns the slice of `count` rows that belongs to this process."""
    index, processes = jax.process_index(), jax.process_count()
    return slice(index * count // processes, (index + 1) * count // processes)


def from_all(value: T) -> list[T]:
    """Gathers a value of any size from every process, in order. It is also a barrier."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    own = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = process_allgather(np.array(len(own)))
    padded = process_allgather(np.pad(own, (0, (1 << int(sizes.max()).bit_length()) - len(own))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(padded, sizes, strict=True)]


def from_all_or_raise(action: Callable[[], T]) -> list[T]:
    """Runs `action` in every process and gathers the results.

    An `OSError` or a `ValueError` in one is raised in all, so that none hangs.
    """
    outcome: Any
    try:
        outcome = action()
    except (OSError, ValueError) as error:
        outcome = error
    outcomes = from_all(outcome)
    for each in (outcome, *outcomes):
        if isinstance(each, Exception):
            raise each
    return outcomes


def together(action: Callable[[], T]) -> T:
    """Is `from_all_or_raise` for a result that stays in its process."""
    if jax.process_count() == 1:
        return action()
    results: list[T] = []
    from_all_or_raise(lambda: results.append(action()))
    return results[0]


def digest(tree: Any) -> str:
    """Computes a short digest of the values of a pytree's arrays."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(local(tree)):
        hashed.update(np.asarray(leaf).tobytes())
    return hashed.hexdigest()[:16]


def check_same(describe: Callable[[], Mapping[str, object]]) -> None:
    """Raises `HostsDifferError` in all processes unless all describe the same values, by name."""
    if jax.process_count() == 1:
        return
    first, *others = from_all_or_raise(lambda: {k: repr(v) for k, v in describe().items()})
    for index, other in enumerate(others, 1):
        differences = [
            f"{name} is {first.get(name, 'not set')[:80]} in process 0 and "
            f"{other.get(name, 'not set')[:80]} in process {index}"
            for name in first | other
            if first.get(name) != other.get(name)
        ]
        if differences:
            raise HostsDifferError(
                f"The hosts differ, so nothing was trained: {'; '.join(differences[:4])}. Give "
                "every host the same settings and the same data, in the same order."
            )


def share(folder: Path) -> bool:
    """Tests whether all processes see the same `folder`, by a marker that the first writes."""
    if jax.process_count() == 1:
        return True
    sign = folder / from_all(f".shared-{uuid.uuid4().hex}")[0]

    def leave() -> None:
        if is_first():
            folder.mkdir(parents=True, exist_ok=True)
            sign.touch()

    from_all_or_raise(leave)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not all(seen := from_all_or_raise(sign.exists)):
        if any(from_all(time.monotonic() > deadline)):
            break
        time.sleep(0.1)
    if is_first():
        sign.unlink()
    return all(seen)


def joined(parts: list[Any]) -> Any:
    """Concatenates the arrays of all processes."""
    parts = [part for own in from_all(parts) for part in own]
    if not parts:
        raise ValueError("There are no examples to evaluate.")
    return np.concatenate(parts)


def local(tree: Any) -> Any:
    """Returns this process's copy of arrays that every process holds whole."""

    def own(leaf: Any) -> Any:
        spread = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        return leaf.addressable_data(0) if spread else leaf

    return jax.tree.map(own, tree)
