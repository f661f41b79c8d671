import numpy as np
import pytest

import idag_jax
from idag_jax import Classification, IdagConfig
from idag_jax.algorithms.idag import solved_graph
from idag_jax.backbones import MLP
from idag_jax.dag.discovery.model.scores import least_squares


def score(A, z, label):
    rows = np.column_stack([z, label, np.ones(len(z))])
    return solved_graph._least_squares(
        A, *solved_graph._standardised(rows.T @ rows, z.shape[1])[:2]
    )


def test_the_score_is_eq_30_for_two_classes_and_ignores_the_order_of_more(x64):
    rng = np.random.default_rng(0)
    y, A = rng.integers(3, size=200), rng.normal(size=(4, 4)) * (1 - np.eye(4))
    z = rng.normal(size=(200, 3)) + (y == 0)[:, None]
    expected = least_squares(A, np.corrcoef(np.column_stack([z, y == 0]).T)) - 1 / 2
    assert score(A, z, np.eye(2)[(y == 0) * 1]) == pytest.approx(expected)
    assert score(A, z, np.eye(3)[y]) == pytest.approx(score(A, z, np.eye(3)[(y + 1) % 3]))


def test_the_solved_mask_keeps_the_causes():
    x = np.random.default_rng(0).normal(size=(20, 64, 2, 5)).astype("f")
    epoch = [{"x": each, "y": (each[..., 0] + each[..., 1] > 0) * 1} for each in x]
    config = IdagConfig(warmup_steps=0, outer_every=20)
    algorithm = idag_jax.idag_features(MLP(()), task=Classification(2), config=config)
    extra = idag_jax.fit(algorithm, epoch * 2).state.extra
    assert extra["h"] <= 1e-3
    assert extra["mask"][:2].min() > 1
    assert extra["mask"][2:].max() < 0.05
