import io

import numpy as np
import pytest
from PIL import Image

from idag_data.images.decoding import MAX_PIXELS, open_image, pixel_view
from idag_data.images.jpeg import plain_jpeg

PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(37, 45, 3), dtype=np.uint8))


def encoded(image=PICTURE, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"subsampling": 0}, {"optimize": True}, {"comment": "a cat"}],
)
def test_the_fast_path_matches_pillow_and_rejects_truncated_files(options):
    content = encoded(**options)
    decoded = plain_jpeg(io.BytesIO(content), 100, MAX_PIXELS)
    np.testing.assert_array_equal(pixel_view(decoded), Image.open(io.BytesIO(content)))
    for length in range(0, len(content) - 8, 7):
        assert plain_jpeg(io.BytesIO(content[:length]), 100, MAX_PIXELS) is None


def test_other_jpegs_are_left_to_pillows_own_reader():
    exif = Image.Exif()
    exif[0x0112] = 6
    others = [encoded(exif=exif), encoded(keep_rgb=True)]
    for content in [*others, *(encoded(PICTURE.convert(mode)) for mode in ("L", "CMYK"))]:
        assert plain_jpeg(io.BytesIO(content), 100, MAX_PIXELS) is None
    assert plain_jpeg(io.BytesIO(encoded()), 100, most_pixels=1000) is None


def test_a_jpeg_four_times_the_size_is_decoded_at_half_scale(tmp_path):
    PICTURE.crop((0, 0, 44, 36)).save(path := tmp_path / "a.jpg")
    assert [open_image(path, size).size for size in (9, 10)] == [(22, 18), (44, 36)]


def test_an_image_too_large_for_one_block_still_gives_its_pixels():
    large = PICTURE.resize((2100, 2100), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(pixel_view(large), large)
