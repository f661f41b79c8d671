import colorsys
import shutil
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

import idag_data
from idag_data import InputError
from idag_data.images import augment, decoding
from idag_data.images import files as images
from idag_data.sources.checks import dataset_warnings
from tests.support import assert_trees_equal, write_pictures

PICTURE = np.kron(
    np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [90, 90, 90]]]), np.ones((16, 16, 1))
)
PICTURE = PICTURE.astype(np.uint8)


def read(path):
    return np.asarray(decoding.open_image(path, 224), float)


@pytest.fixture
def pictures(tmp_path):
    return write_pictures(tmp_path / "pictures")


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.JPG", "CMYK"), ("a.bmp", "P"), ("a.gif", "P"), ("a.tiff", "RGB"), ("a.webp", "RGBA")],
)
def test_formats_give_the_same_picture(tmp_path, name, mode):
    Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    assert np.abs(read(tmp_path / name) - PICTURE).mean() < 6


def test_rotation_depth_and_transparency(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16)).save(tmp_path / "deep.png")
    Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)).save(
        tmp_path / "clear.png"
    )
    np.testing.assert_array_equal(read(tmp_path / "turned.png"), PICTURE)
    assert read(tmp_path / "deep.png")[0, :, 0].tolist() == [0, 100, 255]
    assert read(tmp_path / "clear.png")[0].tolist() == [[255] * 3, [0] * 3]


def test_the_awkward_images(shared):
    folder = shared / "awkward-images"
    paths = images.images_under(folder)
    _, problems = images.check_images(paths, 64)
    assert {paths[row].name for row in problems} == {"truncated.jpg", "truncated.png", "zero.jpg"}
    assert len(paths) - len(problems) == 27
    for name, like in (
        ("cmyk.jpg", "plain.png"),
        ("rgb16.png", "plain.png"),
        ("grey16.png", "grey.png"),
    ):
        assert np.abs(read(folder / name) - read(folder / like)).mean() < 8


def test_unreadable_images_are_reported_or_skipped_and_other_files_ignored(pictures, monkeypatch):
    cats = pictures / "photo" / "cat"
    Image.fromarray(PICTURE).save(cats / "cut.jpg")
    idag_data.load(pictures)
    (cats / "cut.jpg").write_bytes((cats / "cut.jpg").read_bytes()[:-60])
    Image.new("1", (100, 100)).save(cats / "huge.png")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 9999)
    for stray in ("._0.png", "Thumbs.db", "notes.txt"):
        (cats / stray).write_text("x")
    with pytest.raises(
        InputError, match=r"(?s)2 of 38 .*cut.jpg.*huge.png: 100×100.*--skip-unreadable"
    ):
        idag_data.load(pictures)
    assert len(idag_data.load(pictures, skip_unreadable=True).domains["photo"]) == 12


def test_a_missing_class_folder_shifts_no_label(pictures):
    shutil.rmtree(pictures / "photo" / "cat")
    (pictures / "sketch" / "dog").rename(pictures / "sketch" / "Dog")
    (pictures / "empty").mkdir()
    shutil.copy(pictures / "photo/dog/0.png", pictures / "photo/loose.png")
    shutil.copy(pictures / "photo/dog/0.png", pictures / "cartoon/dog/copy.png")
    dataset = idag_data.load(pictures)
    assert dataset.classes == ("cat", "dog")
    assert dataset.domains["photo"].y.tolist() == [1] * 6
    messages = "\n".join(dataset_warnings(dataset))
    for part in (
        "photo has no example of class cat",
        "empty holds no",
        "loose.png",
        "1 images duplicate",
    ):
        assert part in messages


def test_other_depths_of_folder(pictures, tmp_path):
    assert list(idag_data.load(pictures / "photo").domains) == ["photo"]
    assert list(idag_data.load(tmp_path).domains) == ["cartoon", "photo", "sketch"]
    with pytest.raises(InputError, match="no images laid out as domain/class/image"):
        idag_data.load(pictures / "photo" / "cat")


@pytest.mark.parametrize(
    ("name", "top", "folders", "domains"),
    [
        ("pacs", "PACS/kfold", "art_painting cartoon photo sketch", None),
        ("vlcs", "VLCS", "Caltech101 LabelMe SUN09 VOC2007", None),
        (
            "vlcs",
            ".",
            "CALTECH/full CALTECH/train LABELME/full SUN/full PASCAL/full",
            "Caltech101 LabelMe SUN09 VOC2007",
        ),
        ("office-home", "OfficeHomeDataset_10072016", "Art Clipart Product Real_World", None),
        ("domain-net", ".", "clipart infograph painting quickdraw real sketch", None),
    ],
)
def test_benchmarks_as_they_are_distributed(pictures, tmp_path, name, top, folders, domains):
    root = tmp_path / "data"
    with pytest.raises(InputError, match=r"Get .* unpack it .* --data-dir"):
        idag_data.load(name, data_dir=root)
    for folder in folders.split():
        shutil.copytree(pictures / "photo", root / top / folder)
    dataset = idag_data.load(name, data_dir=root)
    assert [key.replace(" ", "_") for key in dataset.domains] == (domains or folders).split()
    assert {len(examples) for examples in dataset.domains.values()} == {12}


def test_the_stream_is_reproducible_augmented_and_labelled(pictures):
    domains = idag_data.load(pictures, image_size=16).domains
    batches = idag_data.training_batches(domains, 12, seed=1)
    first = list(islice(batches(0), 3))
    assert_trees_equal(next(batches(2)), first[2])
    assert first[0]["x"].shape == (12, 3, 16, 16, 3)
    assert len({image.tobytes() for batch in first for image in batch["x"][:, 0]}) == 36
    np.testing.assert_array_equal(first[0]["x"].mean((2, 3, 4)) > 0.42, first[0]["y"])

    plain = next(idag_data.training_batches(domains, 12, augmented=False)(0))["x"][:, 1]
    evaluated = next(idag_data.evaluation_batches(domains["photo"]))["x"]
    assert {image.tobytes() for image in plain} == {image.tobytes() for image in evaluated}
    (pictures / "photo/cat/0.png").unlink()
    with pytest.raises(InputError, match=r"become unreadable: .*0\.png"):
        next(batches(0))


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4), st.integers(1, 500), st.integers(1, 500))
def test_a_crop_keeps_70_to_100_percent(draws, width, height):
    left, top, right, bottom = augment.crop_box(width, height, np.array(draws))
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    assert (right - left) * (bottom - top) / (width * height) == pytest.approx(0.7 + 0.3 * draws[0])


@pytest.mark.parametrize(
    ("position", "draw", "expected"),
    [
        (0, 0.0, lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
        (1, 1.0, lambda image: ImageEnhance.Brightness(image).enhance(1.3)),
        (2, 0.0, lambda image: ImageEnhance.Contrast(image).enhance(0.7)),
        (3, 0.0, lambda image: ImageEnhance.Color(image).enhance(0.7)),
        (4, 0.5 + 0.5 / 0.9, lambda image: np.roll(image, 1, axis=-1)),  # A third of a turn.
        (5, 0.0, lambda image: image.convert("L").convert("RGB")),
    ],
)
def test_each_jitter_equals_pillows(position, draw, expected):
    draws = np.full(6, 0.5, "f")
    draws[position] = draw
    jittered = augment.flip_and_jitter(Image.fromarray(PICTURE), draws)
    np.testing.assert_allclose(jittered, expected(Image.fromarray(PICTURE)), atol=1)


@given(st.tuples(*[st.integers(0, 255)] * 3), st.floats(-1 / 3, 1 / 3))
def test_a_turn_of_the_hue_equals_hsvs(colour, turn):
    hue, saturation, value = colorsys.rgb_to_hsv(*colour)
    expected = colorsys.hsv_to_rgb((hue + turn) % 1, saturation, value)
    turned = augment.rotate_hue(np.array([[colour]], np.uint8), turn)
    np.testing.assert_allclose(turned[0, 0], expected, atol=0.501)


@pytest.mark.slow
def test_a_program_ends_quietly_with_a_stream_still_open(pictures):
    program = (
        "import sys, idag_data\n"
        "stream = idag_data.training_batches(idag_data.load(sys.argv[1]).domains, 200)(0)\n"
        "next(stream)"
    )
    command = [sys.executable, "-c", program, pictures]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (ended.returncode, ended.stderr) == (0, "")
