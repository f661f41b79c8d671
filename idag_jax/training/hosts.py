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
from jax.experimental.multihost_utils import process_allgather
from numpy.typing import NDArray

T = TypeVar("T")

_SECONDS_TO_APPEAR = 10.0  # A network file system may be slow to show a new file.


class HostsDifferError(ValueError):
    """Raised in every process when they do not all hold the same data or settings."""


def is_first() -> bool:
    """Tests whether this is process 0, which writes the job's files."""
    return jax.process_index() == 0


def local_rows(count: int) -> slice:
    """Returns the slice of `count` rows that belongs to this process."""
    index, processes = jax.process_index(), jax.process_count()
    return slice(index * count // processes, (index + 1) * count // processes)


def all_gather(value: T) -> list[T]:
    """Gathers a picklable value from every process, in order. It is also a barrier."""
    if jax.process_count() == 1:
        return [value]
    pickled = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(process_allgather(np.array(len(pickled))).max())
    padding = (1 << longest.bit_length()) - len(pickled)  # Few lengths, so few programs to compile.
    return [pickle.loads(row.tobytes()) for row in process_allgather(np.pad(pickled, (0, padding)))]


def gather_results(action: Callable[[], T]) -> list[T]:
    """Runs `action` in every process and gathers the results.

    An `OSError` or a `ValueError` in one process is raised in all, so that none hangs.
    """
    try:
        result = action()
    except (OSError, ValueError) as error:
        all_gather(error)
        raise
    for outcome in (outcomes := all_gather(result)):
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def run_on_all(action: Callable[[], T]) -> T:
    """Runs `action` as `gather_results` does, but returns only this process's result."""
    results: list[T] = []
    gather_results(lambda: results.append(action()))
    return results[0]


def digest(tree: Any) -> str:
    """Computes a short digest of the values of a pytree's arrays."""
    values = hashlib.sha256()
    for leaf in jax.tree.leaves(local(tree)):
        values.update(np.asarray(leaf).tobytes())
    return values.hexdigest()[:16]


def check_same(describe: Callable[[], Mapping[str, object]]) -> None:
    """Raises `HostsDifferError` in all processes unless `describe` gives the same values in all."""
    if jax.process_count() == 1:
        return
    first, *others = gather_results(lambda: {k: repr(v) for k, v in describe().items()})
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


def is_shared_folder(folder: Path) -> bool:
    """Tests whether all processes see the same `folder`, by a marker file that the first writes."""
    if jax.process_count() == 1:
        return True
    marker = folder / all_gather(f".shared-{uuid.uuid4().hex}")[0]

    def write_marker() -> None:
        if is_first():
            folder.mkdir(parents=True, exist_ok=True)
            marker.touch()

    run_on_all(write_marker)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not all(seen := gather_results(marker.exists)):
        if any(all_gather(time.monotonic() > deadline)):
            break
        time.sleep(0.1)
    if is_first():
        marker.unlink()
    return all(seen)


def concatenate(parts: list[Any]) -> Any:
    """Concatenates the arrays of all processes."""
    parts = [part for process_parts in all_gather(parts) for part in process_parts]
    if not parts:
        raise ValueError("There are no examples to evaluate.")
    return np.concatenate(parts)


def _spans_hosts(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def is_sharded(leaf: Any) -> bool:
    """Tests whether an array is split across processes, so that this one holds only a part."""
    return _spans_hosts(leaf) and not leaf.is_fully_replicated


def to_numpy(leaf: Any) -> NDArray[Any]:
    """Returns a whole array in host memory. For a sharded one, every process must call it."""
    return process_allgather(leaf, tiled=True) if is_sharded(leaf) else np.asarray(leaf)


def local(tree: Any) -> Any:
    """Returns this process's copy of arrays that are replicated on all processes."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0) if _spans_hosts(leaf) else leaf, tree)
