"""Plain handwritten digits, from which the named digit sets are made."""

import gzip
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_data.errors import InputError
from idag_data.sources.tfds import prepared

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_ADVICE = (
    f"Put MNIST's four idx files ({', '.join(_FILES)}; gzipped or not) in a folder, "
    "and pass it as --data-dir."
)


class Digits(NamedTuple):
    """Holds grey images, light on black, and the digits that they show."""

    images: NDArray[np.uint8]
    labels: NDArray[np.int32]


def _read_idx(path: Path, axes: int) -> NDArray[np.uint8]:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if path.suffix.lower() == ".gz" else raw
        magic, *shape = np.frombuffer(raw, ">u4", count=axes + 1)
        if magic != 0x800 + axes:
            raise ValueError("it has another header")
        return np.frombuffer(raw, np.uint8, offset=4 * (axes + 1)).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is not a whole MNIST idx file: {error}.") from error


def _read_pair(images_path: Path, labels_path: Path) -> Digits:
    images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
    if len(images) != len(labels) or not len(labels) or labels.max() > 9:
        raise InputError(f"{labels_path} does not hold a digit for each image of {images_path}.")
    return Digits(images, labels.astype(np.int32))


def _from_tfds(data_dir: Path | None) -> tuple[Digits, Digits]:
    builder = prepared("mnist", data_dir, _ADVICE)

    def read(split: str) -> Digits:
        rows = builder.as_dataset(split=split, batch_size=-1)
        return Digits(rows["image"].numpy()[..., 0], rows["label"].numpy().astype(np.int32))

    return read("train"), read("test")


def load_mnist(data_dir: Path | None) -> tuple[Digits, Digits]:
    """Loads the training and test digits, from a folder of idx files or TensorFlow Datasets."""
    if data_dir is None:
        return _from_tfds(None)
    if not data_dir.is_dir():
        raise InputError(f"There is no folder {data_dir}. {_ADVICE}")
    # Unpacking tools write "train-images.idx3-ubyte" as often as "train-images-idx3-ubyte".
    by_name = {
        re.sub(r"\.gz$", "", path.name.lower()).replace(".", "-"): path
        for path in sorted(data_dir.iterdir())
        if path.is_file()
    }
    missing = [name for name in _FILES if name not in by_name]
    if len(missing) == len(_FILES) and any(data_dir.glob("mnist/*/dataset_info.json")):
        return _from_tfds(data_dir)
    if missing:
        raise InputError(f"{data_dir} lacks {missing[0]}. {_ADVICE}")
    paths = [by_name[name] for name in _FILES]
    return _read_pair(*paths[:2]), _read_pair(*paths[2:])


def load_bundled_digits() -> tuple[Digits, Digits]:
    """Loads the 1,797 UCI digits (Alpaydin and Kaynak) in scikit-learn, framed as MNIST's are."""
    from scipy.ndimage import zoom
    from sklearn.datasets import load_digits

    bunch = load_digits()
    ink = zoom(bunch.images / 16, (1, 2.5, 2.5), order=3, mode="grid-constant", grid_mode=True)
    # With more contrast, thin strokes survive the palette recipe's binarisation.
    images = np.pad((255 * (2 * ink - 0.3).clip(0, 1)).astype(np.uint8), ((0, 0), (4, 4), (4, 4)))
    labels = bunch.target.astype(np.int32)
    test = np.arange(len(labels)) % 4 == 0
    return Digits(images[~test], labels[~test]), Digits(images[test], labels[test])
