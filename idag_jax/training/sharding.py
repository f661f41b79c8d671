"""Data parallelism: the state on every device, a batch split along its first axis."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from idag_jax.training import hosts


class Layout:
    """Replicates states and shards batches, by default over the devices of all processes."""

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        self._mesh = Mesh(np.array(devices or jax.devices()), ("batch",))
        self.local_devices = self._mesh.local_devices
        self.replicated = NamedSharding(self._mesh, PartitionSpec())

    def local(self) -> "Layout":
        return Layout(self.local_devices)

    def _place(self, tree: Any, sharding: NamedSharding) -> Any:
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)
        return jax.make_array_from_process_local_data(sharding, jax.tree.map(np.asarray, tree))

    def replicate(self, tree: Any) -> Any:
        return self._place(hosts.local(tree), self.replicated)

    def shard(self, batch: Any, axis: int = 0) -> Any:
        """Splits a batch over the devices. `batch` is this process's part of the whole."""
        rows, size = jax.tree.leaves(batch)[0].shape[axis], len(self.local_devices)
        if rows % size:
            raise ValueError(
                f"A batch size of {rows} cannot be split over {size} devices: "
                f"use a multiple of {size}."
            )
        return self._place(batch, NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "batch")))
