"""`idag bench input`: augmented 224×224 images a second, from tf.data and from a DataLoader."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

import idag_data
from idag_bench.output.console import say
from idag_bench.speed.timing import (
    check_writable,
    has_torch,
    in_own_process,
    peak_megabytes,
    publish,
)
from idag_data import Examples, InputError
from idag_data.cores import usable_cores
from idag_data.images.augment import crop_box
from idag_data.images.files import ImageFiles

_SIZE, _BATCH, _WARM_UP_BATCHES = 224, 32, 4


def _write_pictures(root: Path) -> Path:
    """Writes JPEGs of PACS's size, with about as much detail."""
    rng = np.random.default_rng(0)
    for domain, label in itertools.product("abc", "xy"):
        (root / domain / label).mkdir(parents=True)
        for index in range(16):
            coarse = Image.fromarray(rng.integers(256, size=(28, 28, 3), dtype=np.uint8))
            coarse.resize((227, 227)).save(root / domain / label / f"{index}.jpg")
    return root


def _rate(batches: Iterator[Any], images_in_one: int, count: int) -> float:
    for _ in itertools.islice(batches, _WARM_UP_BATCHES):
        pass
    start = time.perf_counter()
    for _ in itertools.islice(batches, count):
        pass
    return count * images_in_one / (time.perf_counter() - start)


def _ours(domains: dict[str, Examples], copies: int, count: int) -> tuple[float, float | None]:
    repeated = {n: e.take(np.tile(np.arange(len(e)), copies)) for n, e in domains.items()}
    batches = idag_data.training_batches(repeated, _BATCH, as_bytes=True)(0)
    return _rate(batches, _BATCH * len(domains), count), peak_megabytes()


class _Augmented:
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


def _peer(paths: Any, images_in_one: int, count: int) -> tuple[float, None]:
    from torch.utils.data import DataLoader

    # It has an end, since a worker that is stopped while it hands over a batch aborts.
    rows = range((_WARM_UP_BATCHES + count) * images_in_one)
    loader = DataLoader(_Augmented(paths), images_in_one, sampler=rows, num_workers=usable_cores())
    return _rate(iter(loader), images_in_one, count), None  # Its workers' memory is their own.


def run_benchmark(data: Path | None, count: int, json_path: Path | None) -> None:
    check_writable(json_path)
    with tempfile.TemporaryDirectory() as scratch:
        domains = idag_data.load(data or _write_pictures(Path(scratch))).domains
        files = [each.x for each in domains.values() if isinstance(each.x, ImageFiles)]
        if not files:
            raise InputError(f"{data} is not a folder of images.")
        paths = np.concatenate([x.paths for x in files])
        jobs: list[Any] = [
            ("tf.data", copies * len(paths), _ours, domains, copies)
            for copies in (1, 10, -(-586_575 // len(paths)))  # The last is DomainNet's size.
        ]
        if with_torch := has_torch():
            jobs.insert(1, ("PyTorch DataLoader", len(paths), _peer, paths, _BATCH * len(domains)))
        rows = []
        for library, examples, *call in jobs:
            say(f"Timing {library} on {examples:,} examples")
            rate, peak = in_own_process(*call, count)
            rows.append({"library": library, "examples": examples, "rate": rate, "peak_mb": peak})
    columns = {
        "library": ("library", ""),
        "examples": ("examples", ",d"),
        "rate": ("images a second", ",.0f"),
        "peak_mb": ("peak MB", ",.0f"),
    }
    publish(rows, columns, ["pillow", "torch"][: 1 + with_torch], json_path)
