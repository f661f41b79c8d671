"""`idag bench input`: augmented 224×224 images a second, from tf.data and from a DataLoader."""

import collections
import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

import idag_data
from idag_bench.output.console import say
from idag_bench.speed import timing
from idag_data import Examples, InputError
from idag_data.cores import usable_cores
from idag_data.images.augment import crop_box
from idag_data.images.files import ImageFiles

_SIZE, _BATCH, _WARM_UP_BATCHES = 224, 32, 4
_DOMAIN_NET_IMAGES = 586_575
_COLUMNS = {
    "library": ("library", ""),
    "examples": ("examples", ",d"),
    "rate": ("images a second", ",.0f"),
    "peak_mb": ("peak MB", ",.0f"),
}


def _write_images(root: Path) -> Path:
    """Writes JPEGs of PACS's size, with about as much detail."""
    rng = np.random.default_rng(0)
    for domain, label in itertools.product("abc", "xy"):
        (root / domain / label).mkdir(parents=True)
        for index in range(16):
            coarse = Image.fromarray(rng.integers(256, size=(28, 28, 3), dtype=np.uint8))
            coarse.resize((227, 227)).save(root / domain / label / f"{index}.jpg")
    return root


def _images_per_second(batches: Iterator[Any], batch_size: int, count: int) -> float:
    def consume(length: int) -> None:
        collections.deque(itertools.islice(batches, length), maxlen=0)

    consume(_WARM_UP_BATCHES)
    return 1e3 * count * batch_size / timing.milliseconds(lambda: consume(count))


def _time_tf_data(
    domains: dict[str, Examples], copies: int, count: int
) -> tuple[float, float | None]:
    """Returns the rate and the peak memory, with each domain repeated `copies` times."""
    repeated = {n: e.take(np.tile(np.arange(len(e)), copies)) for n, e in domains.items()}
    batches = idag_data.training_batches(repeated, _BATCH, as_bytes=True)(0)
    return _images_per_second(batches, _BATCH * len(domains), count), timing.peak_megabytes()


class _PeerDataset:
    """Applies appendix E.4's augmentation, with the Pillow calls that torchvision makes."""

    def __init__(self, paths: Any) -> None:
        self.paths = paths

    def __getitem__(self, index: int) -> Any:
        rng = np.random.default_rng(index)
        image = Image.open(self.paths[index % len(self.paths)]).convert("RGB")
        image = image.crop(crop_box(*image.size, rng.random(4)))
        image = image.resize((_SIZE, _SIZE), Image.Resampling.BILINEAR)
        if rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(rng.uniform(0.7, 1.3))
        hue, *others = image.convert("HSV").split()
        hue = Image.fromarray(np.asarray(hue) + np.uint8(rng.integers(-76, 77) % 256))
        image = Image.merge("HSV", (hue, *others)).convert("RGB")
        if rng.random() < 0.1:
            image = image.convert("L").convert("RGB")
        return np.asarray(image, np.float32) * np.float32(1 / 255)


def _time_data_loader(paths: Any, batch_size: int, count: int) -> tuple[float, None]:
    from torch.utils.data import DataLoader

    # The sampler is finite, since a worker aborts if it is stopped while it hands over a batch.
    rows = range((_WARM_UP_BATCHES + count) * batch_size)
    loader = DataLoader(_PeerDataset(paths), batch_size, sampler=rows, num_workers=usable_cores())
    return _images_per_second(iter(loader), batch_size, count), None  # Workers' memory is unknown.


def run_benchmark(data: Path | None, count: int, json_path: Path | None) -> None:
    """Times `count` batches of the data: as it is, ten times as large, and at DomainNet's size."""
    timing.check_writable(json_path)
    rows: list[timing.Row] = []

    def measure(library: str, examples: int, *call: Any) -> None:
        say(f"Timing {library} on {examples:,} examples")
        rate, peak = timing.in_own_process(*call, count)
        rows.append(dict(zip(_COLUMNS, (library, examples, rate, peak), strict=True)))

    with tempfile.TemporaryDirectory() as scratch:
        domains = idag_data.load(data or _write_images(Path(scratch))).domains
        files = [domain.x for domain in domains.values() if isinstance(domain.x, ImageFiles)]
        if not files:
            raise InputError(f"{data} is not a folder of images.")
        paths, with_torch = np.concatenate([x.paths for x in files]), timing.has_torch()
        for copies in (1, 10, math.ceil(_DOMAIN_NET_IMAGES / len(paths))):
            measure("tf.data", copies * len(paths), _time_tf_data, domains, copies)
        if with_torch:
            size = _BATCH * len(domains)
            measure("PyTorch DataLoader", len(paths), _time_data_loader, paths, size)
    rows.sort(key=lambda row: row["examples"])
    timing.show_and_save(
        rows, _COLUMNS, ["pillow", "torch"] if with_torch else ["pillow"], json_path
    )
