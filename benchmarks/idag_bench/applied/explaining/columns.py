"""Permutation importance of each column. It needs no gradient, so it works for trees too."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from idag_bench.applied.explaining.responses import DrawnExamples, ExplainedModel, Floats

_MOST_TRIED = 256
_SWAPPED_ROWS = 16_384  # Summed over all columns.


def _largest_correlations(x: Floats, outputs: Floats, loadings: Floats | None) -> Floats:
    """Returns each feature's largest absolute correlation with an output or a child."""
    x, outputs = x - x.mean(0), outputs - outputs.mean(0)
    norms = np.outer(np.linalg.norm(x, axis=0), np.linalg.norm(outputs, axis=0))
    scores = np.abs(x.T @ outputs) / np.maximum(norms, 1e-12)
    return (scores if loadings is None else np.hstack([scores, np.abs(loadings)])).max(1)


def measure_columns(
    model: ExplainedModel, drawn: DrawnExamples, loadings: Floats | None
) -> list[dict[str, Any]]:
    """Returns the mean `change` in the prediction when each column gets another row's value.

    The largest comes first. Of very many columns, only those that correlate most are tried. Each
    array of a nested input counts as one column.
    """
    encoding, total = model.encoding, len(drawn.y)
    x, rng = drawn.inputs(np.arange(total)), np.random.default_rng(0)
    leaves, tree = jax.tree.flatten(x)
    if encoding.structure:
        names = [f"x{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(x)]
        origins = np.array(names)
    else:
        origins = np.array(encoding.origins or [f"x{list(i)}" for i in np.ndindex(x.shape[1:])])
        scores = _largest_correlations(x.reshape(total, -1), drawn.responses, loadings)
        names = list(dict.fromkeys(origins[np.argsort(-scores, kind="stable")].tolist()))
        names = names[:_MOST_TRIED]
    rows = drawn.evenly_spaced(min(_SWAPPED_ROWS // len(names), 512))
    donors = rng.choice(total, len(rows))

    def swapped() -> Iterator[Any]:
        original, donated = ([leaf[chosen] for leaf in leaves] for chosen in (rows, donors))
        for name in names:
            mask = origins == name
            masks = mask if encoding.structure else [mask.reshape(encoding.shape)]
            yield jax.tree.unflatten(tree, map(np.where, masks, donated, original))

    after = model(swapped()).reshape(len(names), len(rows), -1)
    changes = model.change(drawn.responses[rows], after).mean(1)

    def describe(name: str, change: float) -> dict[str, Any]:
        by_child = [] if loadings is None else loadings[origins == name].T
        strongest = [float(max(correlations, key=abs, default=0)) for correlations in by_child]
        return {"column": name, "change": float(change), "children": strongest}

    return [describe(names[i], changes[i]) for i in np.argsort(-changes, kind="stable")]
