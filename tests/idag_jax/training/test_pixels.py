import colorsys
from itertools import islice

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import idag_data
import idag_jax
from idag_jax.backbones import MLP
from idag_jax.training.pixels import flip_and_jitter, unpack_pixels
from tests.support import assert_trees_close, assert_trees_equal, write_pictures


@given(st.tuples(*[st.floats(0, 1, width=32)] * 3), st.floats(0, 1))
def test_rotating_the_hue_matches_hsv(colour, draw):
    hue, saturation, value = colorsys.rgb_to_hsv(*colour)
    expected = colorsys.hsv_to_rgb((hue + 0.3 * (2 * draw - 1)) % 1, saturation, value)
    turned = jax.jit(flip_and_jitter)(np.float32([[colour]]), np.float32([0.5] * 4 + [draw, 0.5]))
    np.testing.assert_allclose(turned[0, 0], expected, atol=1e-5)


def test_the_device_augments_examples_and_views_as_pillow_does_on_the_host(tmp_path):
    domains = idag_data.load(write_pictures(tmp_path), image_size=16).domains
    domains = {n: idag_data.Examples(e.x, e.y, {"other": e.x[::-1]}) for n, e in domains.items()}
    on_host, as_bytes = (
        next(idag_data.training_batches(domains, 24, views=True, as_bytes=choice)(3))
        for choice in (False, True)
    )
    assert as_bytes["pixels"].dtype == np.uint8
    assert (as_bytes["jitter"][..., 5] < 0.1).any()
    assert_trees_close(
        unpack_pixels(as_bytes), on_host, 4 / 255
    )  # Pillow rounds at each of 4 changes.


def test_training_on_bytes_equals_training_on_their_floats_and_resumes_exactly(tmp_path):
    domains = idag_data.load(write_pictures(tmp_path / "pictures"), image_size=8).domains
    batches = idag_data.training_batches(domains, 4, as_bytes=True)
    algorithm = idag_jax.erm(MLP((4,)), task=idag_jax.Classification(2))
    straight = idag_jax.fit(algorithm, batches, steps=6).state
    floats = [jax.device_get(unpack_pixels(batch)) for batch in islice(batches(0), 6)]
    assert_trees_close(straight, idag_jax.fit(algorithm, floats).state)
    for steps in (2, 6):
        resumed = idag_jax.fit(algorithm, batches, steps=steps, checkpoint_dir=tmp_path / "run")
    assert_trees_equal(resumed.state, straight)
