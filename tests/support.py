"""Small data, models and comparisons that several test files use."""

import gzip
import re
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from PIL import Image

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
CLASSES, DOMAINS, INPUTS = 3, 2, 5
HOSTILE = "<b>$x^{$"
ACCELERATORS = ("cuda", "tpu")


class Awkward(nn.Module):
    """A user's module with both things that tie an example to its batch."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(6, use_bias=False)(x))
        return nn.Dropout(0.2, deterministic=not train)(nn.tanh(x))


def make_batch(step, size=8, views=False):
    rng = np.random.default_rng(step)
    y = rng.integers(CLASSES, size=(size, DOMAINS), dtype=np.int32)
    x = (rng.normal(size=(size, DOMAINS, INPUTS)) + 3 * np.eye(INPUTS)[y]).astype(np.float32)
    batch = {"x": x, "y": y}
    if views:
        batch["views"] = x[:, :, None] + rng.normal(size=(size, DOMAINS, 2, INPUTS)).astype("f")
        batch["view_mask"] = rng.random((size, DOMAINS, 2)) < 0.7
    return batch


def stream(**options):
    return lambda start: (make_batch(step, **options) for step in range(start, 10**6))


def assert_trees_close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, left), right in pairs:
        np.testing.assert_allclose(
            left, right, rtol=tolerance, atol=tolerance, err_msg=jax.tree_util.keystr(path)
        )


def assert_trees_equal(actual, expected):
    assert_trees_close(actual, expected, tolerance=0)


def idx_bytes(array):
    return np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes()


def bar_digits(count, seed):
    """Stand-ins for MNIST: digit d is a bright bar at height d, on faint noise."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(10, size=count, dtype=np.uint8)
    images = rng.integers(40, size=(count, 28, 28), dtype=np.uint8)
    images[np.arange(count), 4 + 2 * labels, 4:24] = 255
    return images, labels


def write_mnist(folder):
    for part, count in (("train", 500), ("t10k", 100)):
        images, labels = bar_digits(count, count)
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(labels)))
    return folder


def write_pictures(root, count=6):
    """Cats are dark and dogs are light, in three domains of different tints."""
    rng = np.random.default_rng(0)
    for tint, domain in enumerate(("cartoon", "photo", "sketch")):
        for name, level in (("cat", 30), ("dog", 170)):
            (root / domain / name).mkdir(parents=True)
            for index in range(count):
                pixels = level + rng.integers(40, size=(40, 48, 3)) + 20 * np.eye(3)[tint]
                Image.fromarray(pixels.astype(np.uint8)).save(root / domain / name / f"{index}.png")
    return root


def write_hospitals(path, count=400):
    """Made-up patients under the heart-disease table's column names. Age and pain decide."""
    rng = np.random.default_rng(0)
    age, pain = rng.integers(30, 80, count), rng.choice(["typical", "none", "atypical"], count)
    site = np.repeat(["Cleveland", "Hungary", "Switzerland", "VA Long Beach"], count // 4)
    risk = (age - 55) / 5 + 2 * (pain == "typical") + rng.normal(size=count)
    columns = {
        "id": np.arange(count) + 1,
        "age": age,
        "dataset": site,
        "cp": pain,
        "chol": rng.integers(150, 350, count) * (site != "Switzerland"),
        "oldpeak": np.where(rng.random(count) < 0.1, np.nan, rng.normal(size=count).round(2)),
        "num": np.clip(np.ceil(risk / 2), 0, 4).astype(int),
    }
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


TINY_GAN = {"image_size": 16, "batch_size": 2} | {
    f"cyclegan.{key}": value
    for key, value in {"blocks": 0, "halvings": 0, "discriminator_halvings": 0}.items()
}


def sets(**settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def clinics(count=900, seed=0):
    """`steady` acts alike everywhere, `turns` changes sign, and `echo` is a shortcut."""
    rng = np.random.default_rng(seed)
    site = np.arange(count) % 3
    steady, turns, noise = rng.normal(size=(3, count))
    risk = 2 * steady + np.array([1, 1, -1])[site] * turns
    ill = (risk + rng.logistic(size=count) > 0).astype(int)
    echo = (1 + site) * (2 * ill - 1) + rng.normal(size=count)
    found = {"steady": steady, "turns": turns, HOSTILE: noise, "echo": echo}
    return pd.DataFrame(found | {"site": np.array(["a", "b", HOSTILE])[site], "ill": ill})


def lowered(function, *arguments, platforms=ACCELERATORS):
    with jax.default_matmul_precision(None):  # As users have it.
        return jax.export.export(jax.jit(function), platforms=platforms)(*arguments).mlir_module()


def assert_portable(text):
    assert not re.search(r"[<x]f64>|callback|custom_call @(?!Sharding|cu_threefry)", text)
