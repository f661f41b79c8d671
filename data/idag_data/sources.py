"""From what a user calls the data to a `Dataset`."""

from pathlib import Path

import numpy as np

from idag_data import digit_sets
from idag_data.dataset import Dataset
from idag_data.errors import choose
from idag_data.mnist import load_bundled_digits, load_mnist

_FROM_MNIST = {
    "colored-mnist": digit_sets.colored,
    "palette-mnist": digit_sets.palette,
    "rotated-mnist": digit_sets.rotated,
}
NAMES = (*_FROM_MNIST, "palette-digits")


def load(data: str, *, data_dir: str | Path | None = None, seed: int = 0) -> Dataset:
    """Loads a named set. The seed draws its colours and label noise, and deals its domains."""
    name = choose(data, NAMES, "data set")
    rng = np.random.default_rng(seed)
    if name == "palette-digits":
        return digit_sets.palette(load_bundled_digits(), rng)
    folder = None if data_dir is None else Path(data_dir).expanduser()
    return _FROM_MNIST[name](load_mnist(folder), rng)
