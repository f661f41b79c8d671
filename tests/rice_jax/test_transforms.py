import jax
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from rice_jax import transforms

KEY = jax.random.key(0)
X = np.random.default_rng(0).uniform(0.35, 0.65, (3, 2, 12, 12, 3)).astype("f")
X[:, 1] = X[:, 1] / 2 + 0.2
FOR_IMAGES = [name for name in transforms.__all__ if name not in ("resample_columns", "mix_style")]


@pytest.mark.parametrize("name", FOR_IMAGES)
def test_a_view_is_a_valid_image_even_of_a_blank_one(name):
    view = jax.jit(getattr(transforms, name))
    assert np.abs(view(KEY, X) - X).max() > 0.01
    for x in (X, 0 * X[:1, :1, ..., :1]):
        result = view(KEY, x)
        assert (result.shape, result.dtype) == (x.shape, x.dtype)
        assert 0 <= result.min() <= result.max() <= 1
    with pytest.raises(ValueError, match="takes images"):
        view(KEY, X[:, 0])


def test_grey_matches_pillow():
    pixels = (255 * X).astype(np.uint8)
    expected = Image.fromarray(pixels[0, 0]).convert("L").convert("RGB")
    np.testing.assert_allclose(255 * transforms.grey(KEY, pixels / 255)[0, 0], expected, atol=0.51)


def test_recolouring_keeps_the_distances_between_colours():
    gaps = (
        np.linalg.norm(x - x[:, :, :1], axis=-1) for x in (jax.jit(transforms.recolour)(KEY, X), X)
    )
    np.testing.assert_allclose(*gaps, atol=1e-5)


def test_colour_statistics_come_from_another_domain_or_else_another_image():
    for statistic in (np.mean, np.std):
        moved = statistic(np.asarray(jax.jit(transforms.colour_statistics)(KEY, X)), (2, 3))
        np.testing.assert_allclose(moved, statistic(X, (2, 3))[:, ::-1], atol=1e-5)
    alone = jax.jit(transforms.colour_statistics)(KEY, X[:2, :1]).mean((2, 3))
    np.testing.assert_allclose(alone, X[1::-1, :1].mean((2, 3)), atol=1e-5)


def test_fourier_takes_the_low_amplitudes_and_keeps_the_rest():
    result = jax.jit(transforms.fourier, static_argnums=2)(KEY, X, 0.1)
    result, original = (np.fft.fft2(x, axes=(2, 3)) for x in (result, X))
    low = np.isin(np.arange(12), (0, 1, 11))
    amplitude = np.where(np.outer(low, low)[..., None], np.abs(original[:, ::-1]), np.abs(original))
    np.testing.assert_allclose(result, amplitude * original / np.abs(original), atol=1e-3)


def test_edges_are_dark_only_at_a_boundary_whatever_its_colours():
    step = np.broadcast_to((np.arange(64) >= 32)[:, None], (1, 1, 64, 64, 3)).astype("f")
    drawn = jax.jit(transforms.edges)(KEY, step)
    assert np.flatnonzero(drawn[0, 0, 5, :, 0] < 0.5).tolist() == [30, 31, 32, 33]
    np.testing.assert_allclose(jax.jit(transforms.edges)(KEY, 0.8 - step / 2), drawn, atol=1e-4)


def test_flips_and_turns():
    np.testing.assert_array_equal(transforms.flip(KEY, X)[1, 1], np.fliplr(X[1, 1]))
    np.testing.assert_array_equal(transforms.flip_vertical(KEY, X)[1, 1], np.flipud(X[1, 1]))
    turned = jax.jit(transforms.quarter_turn)(KEY, X)[1, 1]
    assert sum(np.array_equal(turned, np.rot90(X[1, 1], k)) for k in (1, 2, 3)) == 1
    angle = 30 * float(jax.random.uniform(KEY, (3, 2), minval=-1)[1, 1])
    expected = ndimage.rotate(X[1, 1], angle, reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(jax.jit(transforms.rotate)(KEY, X)[1, 1], expected, atol=1e-4)


def test_resampled_columns_move_together_and_the_others_stay():
    x = np.arange(40, dtype="f").reshape(5, 2, 4)
    view = np.asarray(transforms.resample_columns(KEY, x, [1, 3]))
    np.testing.assert_array_equal(view[..., ::2], x[..., ::2])
    np.testing.assert_array_equal(view[..., 3], view[..., 1] + 2)
    assert (
        sorted(view[..., 1].ravel()) == x[..., 1].ravel().tolist() != view[..., 1].ravel().tolist()
    )
