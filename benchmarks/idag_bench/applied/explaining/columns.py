"""Which columns a model uses. Swapping values needs no gradient, so it serves trees too."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from idag_bench.applied.explaining.sample import Floats, Probe, Sample

_MOST_TRIED = 256
_SWAPPED_ROWS = 16_384  # Rows, times columns.


def _likeliest(x: Floats, outputs: Floats, loadings: Floats | None) -> Floats:
    """Scores each feature by its largest correlation with an output or a child."""
    x, outputs = x - x.mean(0), outputs - outputs.mean(0)
    norms = np.outer(np.linalg.norm(x, axis=0), np.linalg.norm(outputs, axis=0))
    scores = np.abs(x.T @ outputs) / np.maximum(norms, 1e-12)
    return (scores if loadings is None else np.hstack([scores, np.abs(loadings)])).max(1)


def measure_columns(probe: Probe, sample: Sample, loadings: Floats | None) -> list[dict[str, Any]]:
    """Gives each column's `change` in the prediction when it is another row's, the largest first.

    Of very many columns, it tries those that correlate most. Each array of a nested input counts
    as one column.
    """
    encoding, total = probe.model.preparation.encoding, len(sample.y)
    x, rng = sample.inputs(np.arange(total)), np.random.default_rng(0)
    leaves, tree = jax.tree.flatten(x)
    if encoding.structure:
        names = [f"x{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(x)]
        origins = np.array(names)
    else:
        origins = np.array(encoding.origins or [f"x{list(at)}" for at in np.ndindex(x.shape[1:])])
        scores = _likeliest(x.reshape(total, -1), sample.responses, loadings)
        names = list(dict.fromkeys(origins[np.argsort(-scores, kind="stable")].tolist()))
        names = names[:_MOST_TRIED]
    rows = sample.spread(min(_SWAPPED_ROWS // len(names), 512))
    donors = rng.choice(total, len(rows))

    def swapped() -> Iterator[Any]:
        own, other = ([leaf[chosen] for leaf in leaves] for chosen in (rows, donors))
        for name in names:
            mask = origins == name
            masks = mask if encoding.structure else [mask.reshape(encoding.shape)]
            yield jax.tree.unflatten(tree, map(np.where, masks, other, own))

    after = probe(swapped()).reshape(len(names), len(rows), -1)
    changes = probe.change(sample.responses[rows], after).mean(1)

    def with_children(name: str) -> list[float]:
        if loadings is None:
            return []
        own = loadings[origins == name]
        return [float(max(child, key=abs, default=0)) for child in own.T]

    return [
        {"column": names[at], "change": float(changes[at]), "children": with_children(names[at])}
        for at in np.argsort(-changes, kind="stable")
    ]
