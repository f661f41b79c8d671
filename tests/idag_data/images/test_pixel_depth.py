"""Deep files, arrays on other scales, colour profiles and pages."""

import dataclasses
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

import idag_data
from idag_data import InputError
from idag_data.images.decoding import open_image, read_images
from idag_data.images.files import check_images
from idag_data.options import EarlierOptions
from idag_data.pipeline.encoding import Encoding
from idag_data.sources.loading import read_source

RAMP = np.tile(np.linspace(0, 1, 16), (16, 1))


def save(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if values.ndim == 2 or values.dtype == np.uint8:
        Image.fromarray(values).save(path, **options)
        return path

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT" + rows, b"IEND"))))
    return path


def scans(root, stored, suffix, gain=0.5):
    for site, own_gain in (("a", 1), ("t", gain)):
        for name, ramp in (("across", RAMP), ("down", RAMP.T)):
            save(root / site / name / f"0.{suffix}", stored(own_gain * ramp))
    return root


def held_out(dataset):
    return idag_data.split(dataset, test_domain="t", validation_share=0)


def stored_encoding(*inputs):
    encoding = idag_data.fit_encoding(inputs)
    return Encoding.from_json(json.loads(json.dumps(dataclasses.asdict(encoding))))


@pytest.mark.parametrize(
    ("stored", "suffix"),
    [
        (lambda a: (3000 + 600 * a).round().astype("u2"), "png"),
        (lambda a: (3000 + 600 * np.dstack([a] * 3)).round().astype("u2"), "png"),
        (lambda a: (-1000 + 3000 * a).round().astype("i4"), "tif"),
        (lambda a: (1e-4 * a).astype("f4"), "tif"),
        (lambda a: (290 + 15 * a).astype("f4"), "tif"),
    ],
)
def test_the_range_is_fitted_on_training_images_and_stored(tmp_path, stored, suffix):
    parts = held_out(idag_data.load(scans(tmp_path / "s", stored, suffix, 2), image_size=16))
    brighter = (510 * RAMP).clip(0, 255)
    np.testing.assert_allclose(parts.train["a"].x.pixels()[0, ..., 0], 255 * RAMP, atol=1)
    np.testing.assert_allclose(parts.test["t"].x.pixels()[0, ..., 0], brighter, atol=1)

    encoding, path = stored_encoding(parts.train["a"].x), parts.test["t"].x.paths[0]
    alone, _ = check_images([path], 16)
    assert alone.cache_keys != encoding(alone).cache_keys == parts.test["t"].x.cache_keys[:1]
    for pixels in (
        encoding(alone).pixels(),
        read_images([path], 16, 16, encoding.ranges),
        255 * encoding(np.broadcast_to(np.atleast_3d(stored(2 * RAMP)), (1, 16, 16, 3))),
    ):
        np.testing.assert_allclose(pixels[0, ..., 0], brighter, atol=1)


def test_batches_use_the_fitted_range_except_in_an_earlier_run(tmp_path):
    root = scans(tmp_path / "s", lambda a: (3000 + 60 * a).astype("u2"), "png")
    train = held_out(idag_data.load(root, image_size=16)).train
    assert np.ptp(next(idag_data.training_batches(train, 2, augmented=False)(0))["x"]) == 1
    earlier = held_out(read_source(root, EarlierOptions(earlier_edition=3))).train["a"].x
    assert np.unique(stored_encoding(earlier)(earlier).pixels()).tolist() == [12]
    assert earlier.cache_keys == list(earlier.digests)


def test_hot_and_blank_pixels_do_not_set_the_range(tmp_path):
    values = (500 + 50 * RAMP).astype("f4")
    values[0, :3] = 60000, np.nan, -3e38
    files, _ = check_images([save(tmp_path / "hot.tif", values)], 16)
    assert np.ptp(files.pixels()[0, 1:]) > 120


def test_pictures_that_the_training_range_would_flatten_are_refused(tmp_path):
    root = scans(tmp_path / "s", lambda a: (3000 + 60 * a).astype("u2"), "png")
    for name in ("across", "down"):
        save(root / "t" / name / "0.png", (9000 + 60 * RAMP).astype("u2"))
    with pytest.raises(InputError, match=r"run from 9000 to 9060, while .* 3000 to 3060"):
        held_out(idag_data.load(root))


def test_a_model_of_8_bit_files_reads_their_16_bit_and_float_versions(tmp_path):
    plain = (40 + 100 * RAMP).astype("u1")
    files, _ = check_images([save(tmp_path / "plain.png", plain)], 16)
    assert files.cache_keys == list(files.digests)
    paths = [
        save(tmp_path / "words.png", plain.astype("u2") * 257),
        save(tmp_path / "fractions.tif", (plain / 255).astype("f4")),
    ]
    pixels = stored_encoding(files)(check_images(paths, 16)[0]).pixels()
    np.testing.assert_array_equal(pixels[..., 0], [plain, plain])


SCALES = [lambda x: x, lambda x: x / 255, lambda x: x.astype("f4"), lambda x: x.astype(int)]


@pytest.mark.parametrize("trained", SCALES)
def test_arrays_are_alike_as_bytes_and_from_0_to_1(trained):
    x = np.random.default_rng(0).integers(200, size=(4, 8, 8, 3)).astype("u1")
    encoding = stored_encoding(trained(x))
    for given in SCALES:
        examples = idag_data.Examples(encoding(given(x)), np.zeros(4))
        np.testing.assert_allclose(next(idag_data.evaluation_batches(examples))["x"], x / 255, 1e-6)


def test_arrays_in_other_units():
    x = np.broadcast_to(RAMP[..., None], (2, 16, 16, 1))
    np.testing.assert_allclose(stored_encoding(3000 + 60 * x)(3000 + 60 * x), x, atol=1e-6)
    with pytest.raises(InputError, match="run from -2 to 2, while"):
        stored_encoding((255 * x).astype("u1"))(4 * x - 2)


def test_a_colour_profile_is_applied_and_srgb_changes_nothing(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    colours = np.random.default_rng(0).integers(256, size=(16, 16, 3)).astype("u1")
    profiles = {"srgb": srgb, "damaged": b"no profile", "swapped": swapped}
    paths = [save(tmp_path / f"{n}.png", colours, icc_profile=p) for n, p in profiles.items()]
    files, _ = check_images(paths, 16)
    np.testing.assert_array_equal(files.pixels()[:2], [colours, colours])
    np.testing.assert_allclose(files.pixels()[2], colours[..., ::-1], atol=2)
    assert (files.cache_keys == files.digests).tolist() == [True, True, False]
    np.testing.assert_array_equal(open_image(paths[2], 16, None), colours)


def test_a_tiffs_further_pages_are_refused_but_its_thumbnail_is_not(tmp_path):
    first = (255 * RAMP).astype("u1")
    paths = [
        save(tmp_path / f"{side}.tif", first, save_all=True, append_images=[Image.new("L", side)])
        for side in ((4, 4), (16, 16))
    ]
    files, problems = check_images(paths, 16)
    assert list(problems) == [1]
    assert "has 2 pages" in problems[1]
    np.testing.assert_array_equal(read_images(paths[:1], 16, 16, files.ranges)[0, ..., 0], first)
    with pytest.raises(InputError, match="has 2 pages"):
        read_images(paths, 16, 16, files.ranges)
    assert not check_images(paths, 16, as_released=True)[1]
