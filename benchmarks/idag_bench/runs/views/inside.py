"""Computes a frozen backbone's features under a view that acts inside it, to test that view."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from idag_bench.runs.frozen import backbone_function, extract_features
from idag_bench.runs.preprocessing import Frozen
from idag_data import Examples
from idag_data.pipeline.passes import as_floats, stored_batches
from idag_jax.core.early_features import changing_early_features
from idag_jax.training.sharding import using_devices
from rice_jax.inside import InsideView

_BATCH = 24


def _changed(view: InsideView, backbone: Any, x: Any) -> Any:
    with changing_early_features(functools.partial(view.change, jax.random.key(0))):
        return backbone(x)


def features_under(
    views: dict[str, InsideView],
    frozen: Frozen,
    domains: Collection[Examples],
    shape: Sequence[int],
) -> Examples:
    """Returns the domains' features, shuffled together, with those under each view as its views."""
    x = np.concatenate([as_floats(part) for rows in domains for part in stored_batches(rows.x)])
    order = np.random.default_rng(0).permutation(len(x))  # A view borrows from within its batch.
    with using_devices(jax.local_devices()):
        backbone, size = backbone_function(*frozen, shape), _BATCH * jax.local_device_count()

        def features(function: Any) -> Any:
            batches = (x[order[start : start + size]] for start in range(0, len(x), size))
            return extract_features(function, batches, size)

        changed = {
            name: features(jax.tree_util.Partial(functools.partial(_changed, view), backbone))
            for name, view in views.items()
        }
        labels = np.concatenate([rows.y for rows in domains])[order]
        return Examples(features(backbone), labels, views=changed)
