import numpy as np
import pytest
from scipy.ndimage import rotate

import idag_data
from idag_data.sources import digit_sets
from idag_data.sources.mnist import Digits
from tests.support import bar_digits


def made(recipe, train=9000, test=3000):
    parts = tuple(Digits(*bar_digits(count, count)) for count in (train, test))
    return recipe(parts, np.random.default_rng(0)), parts


def test_colored_mnist_has_the_papers_rates():
    dataset, _ = made(digit_sets.colored)
    for name, agreement in (("plus90", 0.9), ("plus80", 0.8), ("minus90", 0.1)):
        domain = dataset.domains[name]
        assert domain.x.shape == (4000, 14, 14, 2)
        digit = domain.x.sum((2, 3)).argmax(1) - 2
        assert np.mean((digit >= 5) == domain.y) == pytest.approx(0.75, abs=0.02)
        assert np.mean(domain.x.sum((1, 2)).argmax(1) == domain.y) == pytest.approx(
            agreement, abs=0.02
        )
        np.testing.assert_array_equal(domain.views[name][..., 0], domain.x[..., 1])


def test_palette_colours_predict_the_class_in_training_only():
    from sklearn.neighbors import KNeighborsClassifier

    dataset, (train, _) = made(digit_sets.palette, 1000, 1000)
    colored, test = dataset.domains["colored"], dataset.domains["test"]

    def told_by_background(domain):
        corner = domain.x[:, :4].mean((1, 2))
        model = KNeighborsClassifier().fit(corner[:500], domain.y[:500])
        return model.score(corner[500:], domain.y[500:])

    assert told_by_background(colored) > 0.95
    assert told_by_background(test) < 0.16
    assert colored.x[:, :4].mean((1, 2)).max(1).min() > 245
    assert np.median(colored.x[:, :4].std((1, 2))) == pytest.approx(10, abs=1)
    np.testing.assert_array_equal(colored.views["original"][..., 2], train.images)


def test_rotated_mnist_equals_scipys_rotation():
    dataset, _ = made(digit_sets.rotated, 50, 10)
    assert list(dataset.domains) == ["0", "15", "30", "45", "60", "75"]
    assert list(dataset.domains["30"].views) == ["15", "45"]
    domain = dataset.domains["15"]
    upright = domain.views["0"].astype(float)
    expected = rotate(upright, 15, axes=(1, 2), reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(domain.x, expected, atol=0.51)


def test_the_seed_decides_the_set(mnist_dir):
    first, again, other = (
        idag_data.load("colored-mnist", data_dir=mnist_dir, seed=seed).domains["plus90"].x
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
