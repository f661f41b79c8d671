"""`--frozen`: a backbone's features, computed once and cached by content."""

import hashlib
import itertools
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from idag_bench.output.progress import progress_bar
from idag_bench.runs.own_encoder import read_encoder
from idag_bench.settings.model import BackboneSettings
from idag_data.cache import Store, file_digest
from idag_data.dataset import Rows
from idag_data.images.files import READER_VERSION, ImageFiles
from idag_data.pipeline.nested import NestedRows
from idag_data.pipeline.passes import as_floats, stored_batches
from idag_jax.training import hosts, signals
from idag_jax.training.evaluate import predict_all
from idag_jax.training.sharding import Layout, using_devices

_FEATURES_VERSION = 1  # Raise it whenever the same pixels and weights would give other features.
BATCH = 8
_BATCHES_SAVED_AT_ONCE = 16

_extracting = threading.Lock()  # Threads of a sweep would otherwise each compute the same features.


def backbone_function(settings: BackboneSettings, weights: Path, shape: Sequence[int]) -> Any:
    """Returns the function from pixels to features, as a pytree that holds the weights."""
    if settings.is_own_encoder:
        return read_encoder(settings, weights, shape)
    backbone = settings.build(weights, strict=False)  # Weights that a run was made with must load.
    variables = jax.jit(backbone.init)(jax.random.key(0), jnp.zeros((1, *shape)))
    return jax.tree_util.Partial(backbone.apply, variables)


def call(function: Any, x: Any) -> Any:
    """Applies a pytree function, so that `jit` takes its arrays as arguments, not as constants."""
    return function(x)


def predict_rows(predict: Callable[[Any, Any], Any], state: Any, x: Rows) -> NDArray[np.floating]:
    """Predicts for every row, in batches of a size that suits the devices."""
    batches = stored_batches(x, scale=Layout().batch_scale)
    return predict_all(predict, state, batches, pixels=not isinstance(x, NestedRows))


def extract_features(
    function: Any, batches: Iterable[NDArray[Any]], size: int
) -> NDArray[np.floating]:
    """Computes the features of batches of pictures, each padded to `size` rows.

    On a CPU two batches run at once, since the layers between products leave cores idle.
    """
    threads = 2 if Layout().local_devices[0].platform == "cpu" else 1
    return predict_all(call, function, batches, None, size, pixels=True, threads=threads)


class Pictures(NamedTuple):
    """Pictures that are read only if their features are not yet known."""

    keys: Sequence[str]
    """Digests of their content, so that a changed picture gets new features."""
    read: Callable[[NDArray[np.integer]], NDArray[Any]]
    """Reads the given rows, as float32 or as bytes."""


def pictures(x: Rows) -> Pictures:
    def read(rows: NDArray[np.integer]) -> NDArray[Any]:
        return np.concatenate(list(stored_batches(x[rows], len(rows))))

    if isinstance(x, ImageFiles):
        return Pictures(x.cache_keys, read)
    array = np.asarray(x)
    kind = f"{array.dtype}{array.shape[1:]}".encode()
    return Pictures([hashlib.sha256(kind + row.tobytes()).hexdigest() for row in array], read)


def precision_suffix(device: Any) -> str:
    """Names how a device rounds products, which depends on its model and on JAX's setting.

    It is empty for a CPU, whose products are in float32 unless an algorithm is named for them.
    """
    precision = jax.config.jax_default_matmul_precision or "default"  # type: ignore[attr-defined]
    if device.platform == "cpu" and not precision.isupper():
        return ""
    return re.sub(r"\W+", "-", f"-{device.device_kind}-{precision}".lower())


def cached_features(
    backbone: BackboneSettings, weights: Path, shape: Sequence[int], parts: Sequence[Pictures]
) -> list[NDArray[np.float32]]:
    """Returns each part's features, and computes only those that are not in the cache.

    Several processes share out the work, and each keeps all of the result.
    """
    title, dtype = (
        ("own", "") if backbone.is_own_encoder else (backbone.name, backbone.config.dtype)
    )
    recipe = (backbone.image_size, dtype, READER_VERSION, _FEATURES_VERSION)
    name = "-".join(map(str, ("features", title, file_digest(weights)[:24], *recipe)))
    name += f"-{zlib.crc32(repr(backbone.size).encode()):x}" if backbone.size else ""
    name += precision_suffix(jax.local_devices()[0])
    store = Store(name)
    with _extracting, using_devices(jax.local_devices()):
        size = BATCH * Layout().batch_scale
        at_once = _BATCHES_SAVED_AT_ONCE * sum(hosts.all_gather(size))
        places = {key: (part, row) for part in parts for row, key in enumerate(part.keys)}
        known = {key: store.get(key) for key in places}
        missing_somewhere = set().union(
            *hosts.all_gather({key for key in known if known[key] is None})
        )
        missing = [key for key in places if key in missing_somewhere]
        function = backbone_function(backbone, weights, shape) if missing else None
        with progress_bar(f"{title} features", len(missing)) as advance:
            for start in range(0, len(missing), at_once):
                keys = missing[start : start + at_once]
                local_places = [places[key] for key in keys[hosts.local_rows(len(keys))]]
                features = extract_features(function, _batches(local_places, size), size)
                known |= (new := {k: row.tobytes() for k, row in zip(keys, features, strict=True)})
                store.put(new.items())
                advance(start + len(keys), "")
                signals.stop_if_interrupted()
    return [
        np.array([np.frombuffer(known[key] or b"", np.float32) for key in part.keys])
        for part in parts
    ]


def _batches(places: list[tuple[Pictures, int]], size: int) -> Iterator[NDArray[Any]]:
    """Reads pictures in batches. `predict_all` pads them to one size, so rounding is repeatable."""
    for start in range(0, len(places), size):
        runs = itertools.groupby(places[start : start + size], key=lambda place: place[0].read)
        parts = [read(np.array([row for _, row in run])) for read, run in runs]
        is_mixed = len({part.dtype for part in parts}) > 1
        yield np.concatenate(list(map(as_floats, parts)) if is_mixed else parts)
