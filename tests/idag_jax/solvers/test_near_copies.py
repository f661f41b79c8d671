import numpy as np
import pytest

from idag_jax.solvers.folds import assign_folds
from idag_jax.solvers.near_copies import copies_of, copy_groups


@pytest.mark.parametrize(("width", "times", "jitter"), [(3, 2, 1e-3), (8, 5, 0.02), (50, 3, 0)])
def test_near_copies_share_a_fold(width, times, jitter):
    rng, source = np.random.default_rng(0), np.arange(150 * times) % 150
    x = rng.normal(size=(150, width))[source] + jitter * rng.normal(size=(len(source), width))
    y = rng.integers(2, size=150)[source]
    fold = assign_folds(np.zeros_like(y), y, 4, groups := copy_groups(x, y))
    assert (fold == fold[source]).all()
    assert np.bincount(fold).min() > 0.2 * len(y)
    assert copies_of(np.arange(len(y)) < 150, groups)[150:].all()


@pytest.mark.parametrize("width", [1, 2, 10])
def test_rows_that_are_alike_by_chance_are_no_copies(width):
    rng = np.random.default_rng(0)
    for x in (rng.normal(size=(600, width)), rng.integers(3, size=(600, width))):
        for y in (rng.integers(2, size=600), (x[:, 0] > 0) * 1, x.sum(1) * 1.0):
            assert copy_groups(x, y) is None
