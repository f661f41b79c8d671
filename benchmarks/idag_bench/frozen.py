"""`--frozen`: a backbone's features, computed once and cached by content."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from idag_bench.catalog import build_backbone
from idag_bench.config import RunConfig
from idag_bench.progress import counting
from idag_data.cache import file_digest, open_store
from idag_data.dataset import Rows
from idag_data.images import READER_VERSION, ImageFiles
from idag_data.pipeline import input_batches
from idag_jax.training.evaluate import predict_all

_FEATURES_VERSION = 1  # Raise it whenever the same pixels and weights would give other features.
_BATCH = 16
_SAVED_AT_ONCE = 64


def backbone_function(config: RunConfig, weights: Path, shape: Sequence[int]) -> Any:
    """From pixels to features, as a pytree that holds the weights."""
    backbone = build_backbone(config, weights)
    variables = jax.jit(backbone.init)(jax.random.key(0), jnp.zeros((1, *shape)))
    return jax.tree_util.Partial(backbone.apply, variables)


def call(function: Any, x: Any) -> Any:
    """Lets `jit` take a pytree function's arrays as arguments, not bake them in as constants."""
    return function(x)


def _keys(x: Rows) -> list[str]:
    if isinstance(x, ImageFiles):
        return list(x.digests)
    array = np.asarray(x)
    kind = f"{array.dtype}{array.shape[1:]}".encode()
    return [hashlib.sha256(kind + row.tobytes()).hexdigest() for row in array]


def cached_features(
    config: RunConfig, weights: Path, shape: Sequence[int], parts: Sequence[Rows]
) -> list[NDArray[np.float32]]:
    """Each part's features. An image's key is its content, so a changed one is never stale."""
    recipe = (config.image_size, config.model.dtype, READER_VERSION, _FEATURES_VERSION)
    name = "-".join(map(str, ("features", config.backbone, file_digest(weights)[:24], *recipe)))
    keys = [_keys(part) for part in parts]
    with open_store(name) as store:
        absent = {
            key: (part, row)
            for part, own in enumerate(keys)
            for row, key in enumerate(own)
            if store.get(key) is None
        }
        if absent:
            with counting(f"{config.backbone} features", len(absent)) as advance:
                function, places = backbone_function(config, weights, shape), list(absent.values())
                for start in range(0, len(places), _SAVED_AT_ONCE):
                    chunk = places[start : start + _SAVED_AT_ONCE]
                    features = predict_all(call, function, _batches(parts, chunk))
                    saved = (keys[part][row] for part, row in chunk)
                    store.put(zip(saved, (row.tobytes() for row in features), strict=False))
                    advance(start + len(chunk), "")
        return [
            np.stack([np.frombuffer(store.get(k) or b"", np.float32) for k in own]) for own in keys
        ]


def _batches(parts: Sequence[Rows], places: list[tuple[int, int]]) -> list[NDArray[np.float32]]:
    """Always of one size, so that one program is compiled and rounding never depends on luck."""
    runs = itertools.groupby(places, key=lambda place: place[0])
    subsets = (parts[part][np.array([row for _, row in run])] for part, run in runs)
    pixels = np.concatenate([batch for subset in subsets for batch in input_batches(subset)])
    padded = np.pad(pixels, [(0, -len(pixels) % _BATCH)] + [(0, 0)] * 3)
    return np.split(padded, len(padded) // _BATCH)
