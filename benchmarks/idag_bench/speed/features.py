"""`idag bench features`: images a second through a frozen backbone, here and in PyTorch."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from idag_bench.output.console import say
from idag_bench.runs.frozen import BATCH, extract_features
from idag_bench.speed.step_cases import PHOTO
from idag_bench.speed.timing import (
    check_writable,
    has_torch,
    in_own_process,
    show_and_save,
    time_network,
)
from idag_data.errors import InputError, choose
from idag_jax.backbones.pretrained import PUBLISHED, pretrained
from idag_jax.training.sharding import Layout

_BATCHES = 4
_PEER = "idag_bench.speed.torch_networks:time_features"
_COLUMNS = {
    "backbone": ("backbone", ""),
    "rate": ("images a second", ",.1f"),
    "peer_rate": ("PyTorch", ",.1f"),
    "times_peer": ("× PyTorch", ".2f"),
}


def _time_features(name: str, repeats: int) -> tuple[Any, float, list[Any], dict[str, Any]]:
    """Returns our features and median milliseconds, and the batches and network for the peer."""
    size = BATCH * Layout().batch_scale
    batches = list(np.random.default_rng(0).random((_BATCHES, size, *PHOTO), np.float32))
    backbone, published = pretrained(name, weights=None), PUBLISHED[name]
    variables = jax.jit(backbone.init)(jax.random.key(0), batches[0][:1])
    function = jax.tree_util.Partial(backbone.apply, variables)
    features, _, median = time_network(lambda: extract_features(function, batches, size), repeats)
    collections = (flatten_dict(tree["network"], sep=".") for tree in variables.values())
    network = {
        "weights": {path: np.array(value) for flat in collections for path, value in flat.items()},
        "family": published.family,
        "heads": getattr(published.network, "heads", 0),
        "mean": published.mean,
        "std": published.std,
    }
    return features, median, batches, network


def run_benchmark(names: list[str], repeats: int, json_path: Path | None) -> None:
    """Times each named backbone, or all of them, and checks that PyTorch's features agree."""
    check_writable(json_path)
    names = [choose(name, PUBLISHED, "backbone") for name in names or PUBLISHED]
    with_torch, rows = has_torch(), []
    for name in names:
        say(f"Timing {name}")
        features, median, batches, network = in_own_process(_time_features, name, repeats)
        rate = 1e3 * len(features) / median
        rows.append(dict.fromkeys(_COLUMNS) | {"backbone": name, "rate": rate})
        if with_torch:
            peer_features, peer_median = in_own_process(_PEER, batches, network, repeats)
            error = float(np.linalg.norm(peer_features - features) / np.linalg.norm(features))
            if not error < 0.01:  # An accelerator multiplies less precisely than float32.
                raise InputError(f"PyTorch's {name} differs from ours by {error:.0%}.")
            speedup = peer_median / median
            rows[-1] |= {"peer_rate": rate / speedup, "times_peer": speedup, "error": error}
    print("Features of 224×224 images in float32, with random weights")
    show_and_save(rows, _COLUMNS, ["jax", "torch"] if with_torch else ["jax"], json_path)
