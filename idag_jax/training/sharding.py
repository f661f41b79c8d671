"""Data parallelism: the state on every device, a batch split along its first axis."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Layout:
    """The two placements that training uses."""

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        mesh = Mesh(np.array(devices or jax.local_devices()), ("batch",))
        self.size: int = mesh.size
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.split = NamedSharding(mesh, PartitionSpec("batch"))

    def shard(self, batch: Any) -> Any:
        rows = len(jax.tree.leaves(batch)[0])
        if rows % self.size:
            raise ValueError(
                f"A batch size of {rows} cannot be split over {self.size} devices: "
                f"use a multiple of {self.size}."
            )
        return jax.device_put(batch, self.split)
