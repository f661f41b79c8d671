"""Communication between the processes of a `jax.distributed` job. One process needs none.

Every process must make the same calls in the same order.
"""

import pickle
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_SECONDS_TO_APPEAR = 10.0  # A network file system may be slow to show a new file.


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
