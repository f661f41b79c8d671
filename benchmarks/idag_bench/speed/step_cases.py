"""The cases that `idag bench step` times. It imports neither JAX nor PyTorch, as both use it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[np.float32]]
"""Parameters and batch statistics in Flax's layouts, keyed by their dotted paths.

The extra key `order` holds the order in which our first step visits the domains.
"""

LEARNING_RATE = 1e-5  # Small, so that the graph stays as it was set while the steps are timed.


@dataclass(frozen=True)
class Case:
    """Describes a step to time. `linear` on 2,048 inputs stands for the head of a ResNet-50."""

    algorithm: str
    backbone: str
    shape: tuple[int, ...]
    batch: int = 32
    domains: int = 3
    classes: int = 7
    with_peer: bool = False

    def random_batch(self) -> dict[str, NDArray[Any]]:
        rng, rows = np.random.default_rng(0), (self.batch, self.domains)
        x = rng.random((*rows, *self.shape), np.float32)
        return {"x": x, "y": rng.integers(self.classes, size=rows, dtype=np.int32)}


class Measured(NamedTuple):
    """Holds the measurements of one case in one library."""

    device: str
    first_ms: float
    median_ms: float
    peak_mb: float | None
    loss: float
    """The first step's loss, from weights that both libraries share."""


PHOTO = (224, 224, 3)
_COLORED_MNIST = (14, 14, 2)

CASES = {
    "mlp": [Case("idag", "mlp", _COLORED_MNIST, 64, 2, 2, with_peer=True)],
    "baselines": [
        Case(name, "mlp", _COLORED_MNIST, 64, 2, 2, with_peer=True)
        for name in ("erm", "fishr", "fish", "mldg")
    ],
    "convnet": [Case("erm", "convnet", (28, 28, 3), 64, 2, 10, with_peer=True)],
    "resnet18": [Case("erm", "resnet18", PHOTO, 8, with_peer=True)],
    "resnet50": [Case(algorithm, "resnet50", PHOTO) for algorithm in ("erm", "idag")],
    "scale": [Case("erm", "linear", (2048,))]
    + [
        Case("idag", "linear", (2048,), 32, domains, classes)
        for domains, classes in ((3, 7), (3, 70), (30, 7), (5, 345))
    ],
}
