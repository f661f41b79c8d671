import gzip
import shutil

import numpy as np
import pytest

from idag_data import InputError
from idag_data.sources.mnist import load_bundled_digits, load_mnist
from tests.support import bar_digits, idx_bytes


def assert_is_the_fixture(parts):
    for part, count in zip(parts, (500, 100), strict=True):
        images, labels = bar_digits(count, count)
        np.testing.assert_array_equal(part.images, images)
        np.testing.assert_array_equal(part.labels, labels)


@pytest.mark.parametrize("rename", [str, str.upper, lambda name: name.replace("-idx", ".idx")])
def test_unpacked_files_read_like_gzipped_ones(mnist_dir, tmp_path, rename):
    for path in mnist_dir.iterdir():
        (tmp_path / rename(path.stem)).write_bytes(gzip.decompress(path.read_bytes()))
    assert_is_the_fixture(load_mnist(tmp_path))
    assert_is_the_fixture(load_mnist(mnist_dir))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "lacks t10k-labels"),
        (lambda path: path.write_bytes(path.read_bytes()[:30]), "not a whole MNIST idx file"),
        (lambda path: path.write_bytes(b"<html>Not found"), "not a whole MNIST idx file"),
        (
            lambda path: path.write_bytes(gzip.compress(idx_bytes(np.zeros(7, np.uint8)))),
            "a digit for each image",
        ),
    ],
)
def test_a_damaged_folder_is_explained(mnist_dir, tmp_path, damage, message):
    folder = shutil.copytree(mnist_dir, tmp_path / "copy")
    damage(folder / "t10k-labels-idx1-ubyte.gz")
    with pytest.raises(InputError, match=message):
        load_mnist(folder)


def test_tensorflow_datasets_own_folder_is_read(tmp_path):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    splits = {}
    for name, count in (("train", 500), ("test", 100)):
        images, labels = bar_digits(count, count)
        splits[name] = [
            (row, {"image": images[row, ..., None], "label": labels[row]}) for row in range(count)
        ]
    features = {
        "image": tfds.features.Image(shape=(28, 28, 1)),
        "label": tfds.features.ClassLabel(num_classes=10),
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        "mnist",
        "3.0.1",
        tfds.features.FeaturesDict(features),
        splits,
        data_dir=tmp_path,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        disable_shuffling=True,
    )
    assert_is_the_fixture(load_mnist(tmp_path))


def test_a_failed_download_says_what_to_get(monkeypatch):
    import tensorflow_datasets as tfds

    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(tfds, "builder", offline)
    with pytest.raises(InputError, match=r"no route.*four idx files.*--data-dir"):
        load_mnist(None)


def test_the_bundled_digits_are_all_used_once():
    train, test = load_bundled_digits()
    assert len(train.labels) + len(test.labels) == 1797
    assert train.images.shape[1:] == (28, 28)


def test_real_mnist(shared):
    train, test = load_mnist(shared / "mnist")
    assert (train.images.shape, test.images.shape) == ((60000, 28, 28), (10000, 28, 28))
    assert train.labels[:5].tolist() == [5, 0, 4, 1, 9]
