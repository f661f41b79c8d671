"""Data parallelism: shards a batch along its first axis, and replicates or shards the state."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from idag_jax.training import hosts

_MIN_SIZE_TO_SHARD = 2**12  # A smaller array would cost a collective, and save nothing.
_ACCELERATOR_BATCH_SCALE = 8  # A multiple of the batch size that suits a CPU's caches.

_thread_devices = contextvars.ContextVar[Sequence[Any] | None]("devices", default=None)


@contextlib.contextmanager
def using_devices(devices: Sequence[Any]) -> Iterator[None]:
    """Restricts this thread's work to the given devices."""
    token = _thread_devices.set(devices)
    try:
        with jax.default_device(devices[0]):
            yield
    finally:
        _thread_devices.reset(token)


def usable_devices() -> Sequence[Any]:
    """Returns the devices that `using_devices` gave this thread, or else those of all processes."""
    return _thread_devices.get() or jax.devices()


class Layout:
    """Places states and batches on a mesh, by default of the devices of all processes."""

    def __init__(self, devices: Sequence[Any] | None = None, shard_state: bool = False) -> None:
        self._mesh = Mesh(np.array(devices or usable_devices()), ("batch",))
        self.local_devices = self._mesh.local_devices
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.shard_state = shard_state and self._mesh.size > 1

    def local(self) -> "Layout":
        """Returns the layout on this process's devices alone."""
        return Layout(self.local_devices)

    @property
    def batch_scale(self) -> int:
        """The factor by which this process's evaluation batches should exceed those of a CPU."""
        on_cpu = self.local_devices[0].platform == "cpu"
        return 1 if on_cpu else _ACCELERATOR_BATCH_SCALE * len(self.local_devices)

    def along(self, axis: int) -> NamedSharding:
        """Returns the sharding that splits one axis over the devices."""
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "batch"))

    def _place(self, tree: Any, sharding: NamedSharding) -> Any:
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)
        return jax.make_array_from_process_local_data(sharding, jax.tree.map(np.asarray, tree))

    def replicate(self, tree: Any) -> Any:
        """Copies a pytree to every device."""
        return self._place(hosts.local(tree), self.replicated)

    def shard(self, batch: Any, axis: int = 0) -> Any:
        """Splits a batch over the devices. `batch` is this process's part of the whole."""
        leaves = jax.tree.leaves(batch)
        if all(getattr(leaf, "sharding", None) == self.along(axis) for leaf in leaves):
            return batch
        rows, size = leaves[0].shape[axis], len(self.local_devices)
        if rows % size:
            raise ValueError(
                f"A batch size of {rows} cannot be split over {size} devices: "
                f"use a multiple of {size}."
            )
        return self._place(batch, self.along(axis))

    def state_sharding(self, state: Any) -> Any:
        """Returns the state's sharding between steps.

        With `shard_state`, each large array is split along its longest axis that divides evenly.
        """

        def of_leaf(leaf: Any) -> NamedSharding:
            lengths = [length * (length % self._mesh.size == 0) for length in leaf.shape]
            splits = leaf.size >= _MIN_SIZE_TO_SHARD and any(lengths)
            return self.along(int(np.argmax(lengths))) if splits else self.replicated

        return jax.tree.map(of_leaf, state) if self.shard_state else self.replicated

    def spread(self, state: Any) -> Any:
        """Shards a replicated state over the devices, if `shard_state` is set."""
        return jax.device_put(state, self.state_sharding(state)) if self.shard_state else state

    def gathered(self, state: Any) -> Any:
        """Replicates a state that `spread` has sharded. Every process must call it."""
        return jax.device_put(state, self.replicated) if self.shard_state else state
