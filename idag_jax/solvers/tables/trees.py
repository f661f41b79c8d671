"""The boosted-tree candidates: grown by scikit-learn, and kept as arrays that JAX can run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from idag_jax.solvers.training_set import Floats, TrainingSet, is_regression

DEPTH = 8
MAX_CLASSES = 30
STAGES = {", stopped early": 0.15, ", stopped midway": 0.4, "": 1.0}
"""The share of the boosting rounds that each candidate takes, by the ending of its name."""


class Forest(NamedTuple):
    """Holds trees as one list of nodes. A leaf is both of its own children."""

    feature: Any
    threshold: Any
    """A row goes to the right if its feature is above this."""
    left: Any
    right: Any
    value: Any
    root: Any
    """[trees]"""
    weight: Any
    """[trees, outputs]: what a tree's leaf adds to each output."""

    def __call__(self, x: Float[Array, "rows features"]) -> Float[Array, "rows outputs"]:
        node = jnp.broadcast_to(self.root, (x.shape[0], len(self.root)))
        for _ in range(DEPTH):
            node = _descend(self, x, node)
        return jnp.matmul(jnp.asarray(self.value)[node], self.weight, precision="highest")


@jax.jit  # So that it is traced once, and not for every level.
def _descend(forest: Forest, x: Array, node: Array) -> Array:
    """Moves each row one level down each tree, from its [rows, trees] nodes."""
    above = jnp.take_along_axis(x, forest.feature[node], axis=1) > forest.threshold[node]
    return jnp.where(above, forest.right[node], forest.left[node])


def join_trees(trees: list[tuple[Any, Floats]]) -> Forest:
    """Joins scikit-learn's arrays of nodes, each with its tree's weights, into a `Forest`."""
    sizes = [len(nodes) for nodes, _ in trees]
    nodes, root = np.concatenate([nodes for nodes, _ in trees]), np.cumsum([0, *sizes[:-1]])
    left, right = (
        np.where(nodes["is_leaf"], np.arange(len(nodes)), nodes[side] + np.repeat(root, sizes))
        for side in ("left", "right")
    )
    exact = nodes["num_threshold"]
    rounded = exact.astype(np.float32)  # Rounded up, it could reach the next value of the feature.
    return Forest(
        nodes["feature_idx"].astype(np.int32),
        np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded),
        left.astype(np.int32),
        right.astype(np.int32),
        nodes["value"].astype(np.float32),
        root.astype(np.int32),
        np.array([weight for _, weight in trees], np.float32),
    )


class BoostedTrees:
    """Fits gradient-boosted trees. Stopping early, midway or at the end makes three candidates."""

    def __init__(self, data: TrainingSet, outputs: int, deep: bool, seed: int) -> None:
        from sklearn import ensemble  # Slow to import.

        count, regression = len(data.y), is_regression(data.y)
        present = np.arange(1) if regression else np.unique(data.y)
        rounds = (200 if deep and count > 3000 else 100) // (2 if len(present) > 2 else 1)
        self.stages = [round(rounds * share) for share in STAGES.values()]
        # A class that these rows lack gets no tree. With two classes, one tree serves both.
        self.weights = np.eye(outputs)[present[-1:] if len(present) == 2 else present]
        self.absent = np.where(np.isin(np.arange(outputs), present), 0, -np.log(100 * count))
        kind = "Regressor" if regression else "Classifier"
        self.model = getattr(ensemble, f"HistGradientBoosting{kind}")(
            learning_rate=(0.08 if deep else 0.12) * (2 if len(present) > 2 else 1),
            max_iter=rounds,
            max_depth=DEPTH if deep else 2,
            max_leaf_nodes=int(np.clip(count // 100, 6, 40)),
            min_samples_leaf=int(np.clip(count // 20, 1, 20)),
            l2_regularization=3.0,
            max_features=min(2 / np.sqrt(data.x.shape[1]), 0.7),
            max_bins=255 if count > 5000 else 63,
            early_stopping=False,
            random_state=seed,
        ).fit(data.x, data.y)

    def outputs(self, x: Floats) -> Iterator[Floats]:
        """Yields each stage's [rows, outputs]."""
        staged = getattr(self.model, "staged_decision_function", self.model.staged_predict)
        for done, raw in enumerate(staged(x), 1):
            if done in self.stages:
                yield raw.reshape(len(x), -1) @ self.weights + self.absent

    def weighted_sum(self, shares: Floats) -> tuple[list[tuple[Any, Floats]], Floats]:
        """Returns the trees and the bias of a weighted sum of the stages, for `join_trees`."""
        factors = (np.arange(self.stages[-1])[:, None] < self.stages) @ shares
        # scikit-learn has no public view of these. A test holds the result to its predictions.
        grown, start = self.model._predictors, self.model._baseline_prediction.ravel()
        trees = [
            (tree.nodes, factor * weight)
            for of_round, factor in zip(grown, factors, strict=True)
            for tree, weight in zip(of_round, self.weights, strict=True)
            if factor
        ]
        return trees, shares.sum() * (start @ self.weights + self.absent)
