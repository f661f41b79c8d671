"""`idag-features` (appendix D.2): the DAG is solved on all features, not learned on prototypes."""

import dataclasses
import math
import warnings
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from idag_jax import dag
from idag_jax.algorithms.idag.learned_graph import DEFAULTS, SHARED_SEARCH, IdagConfig, IdagMethod
from idag_jax.algorithms.idag.prototypes import class_members
from idag_jax.core.contract import Algorithm, Batch, Refitting, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared, batch_features
from idag_jax.core.tasks import Classification, Task
from idag_jax.dag.discovery.model.scores import residual_variances
from idag_jax.dag.discovery.search.continuous import solve
from idag_jax.dag.matrices import Matrix

_ITERATIONS = 10
_TOLERANCE = 1e-3
_FIRST_PENALTY = 1e4  # Any lower, and a solve forgets which way the last one's arrows pointed.


def _polar(with_label: Any) -> tuple[Any, Any]:
    """Splits each feature's covariance with the label into a length and a direction."""
    strength = (with_label**2).sum(1) ** 0.5
    return strength, with_label / strength.clip(min=1e-12)[:, None]


def _least_squares(A: Matrix, covariance: Matrix, with_label: Float[Array, "features k"]) -> Scalar:
    """Computes Eq. 30 for standardised features and a whitened label, which may be a vector.

    Each feature meets the label along the direction in which the two covary. For two classes or a
    number that is the usual score, and for more classes it does not depend on their order.
    """
    strength, direction = _polar(with_label)
    inner, children, parents = A[:-1, :-1], A[:-1, -1], A[-1, :-1]
    left_for_label = jnp.sum((with_label - inner @ with_label) * direction, axis=1)
    features = residual_variances(inner, covariance) + children * (children - 2 * left_for_label)
    label = parents @ (covariance * (direction @ direction.T)) @ parents - 2 * parents @ strength
    return (features.sum() + label) / 2


def _label_as_sink(covariance: Any, with_label: Any) -> Any:
    """Builds the first graph: each feature is a parent of the label, with its ridge weight."""
    strength, direction = _polar(with_label)
    A = np.zeros((len(strength) + 1,) * 2)
    A[-1, :-1] = np.linalg.solve(
        covariance * (direction @ direction.T) + np.eye(len(strength)) / 10, strength
    )
    return A


def _standardised(products: Any, width: int) -> tuple[Any, Any, Any]:
    """Turns the summed products of (features, label, 1) into the inputs of the score.

    Returns the features' correlations, their covariance with the whitened label, and a mask of the
    features that vary.
    """
    moments = np.asarray(products, np.float64) / products[-1, -1]
    covariance = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])
    variances = np.diag(covariance)[:width]
    alive = variances > 1e-6 * variances.max()
    scales = alive / np.sqrt(np.where(alive, variances, 1))
    spreads, axes = np.linalg.eigh(covariance[width:, width:])
    real = spreads > 1e-6 * spreads[-1]
    with_label = (
        scales[:, None] * covariance[:width, width:] @ axes[:, real] / np.sqrt(spreads[real])
    )
    return covariance[:width, :width] * np.outer(scales, scales), with_label, alive


class _SolvedGraph(IdagMethod):
    start = Method.start  # It does not look for children.

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        params, extra = super().init(key, features)
        return {"classifier": params["classifier"]}, {
            "prototypes": extra["prototypes"],
            "graph": params["graph"],
            "mask": jnp.ones(features.shape[-1], features.dtype),
            "h": jnp.zeros((), features.dtype),
            "solved": jnp.zeros((), bool),
            "penalty": jnp.ones((), features.dtype),
        }

    def selected_features(self, state: State, features: Array) -> Array:
        return features * state.extra["mask"]

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        extra, hyper = state.extra, state.hyper
        terms, prototypes = self.contrast(state, features, features * extra["mask"], batch)
        penalty = hyper["in_domain_weight"] * terms["in_domain"]
        penalty += self.after_warmup(state, hyper["cross_domain_weight"] * terms["cross_domain"])
        diagnostics = {"h": extra["h"], "peak_h": extra["h"], "penalty": extra["penalty"]}
        return Outcome(
            self.head(state), penalty, extra | {"prototypes": prototypes}, terms | diagnostics
        )

    def optimizer(self, given: optax.GradientTransformation) -> optax.GradientTransformation:
        return given

    def summarize(self, state: State, batch: Batch) -> Array:
        features, batch = batch_features(self.network, state, batch)
        mask = batch["mask"][..., None]
        label = batch["y"].reshape(mask.shape)
        if isinstance(self.task, Classification):
            label = class_members(features, batch["y"], batch["mask"], self.classes)
        rows = jnp.concatenate([features, label, mask], axis=-1) * mask
        return jnp.einsum("bdf,bdg->fg", rows, rows, precision="highest")

    def refit(self, state: State, sums: Any) -> State:
        """Solves for the graph, starting from the last one. It uses SciPy and cannot be traced."""
        old, step = state.extra, int(state.step)
        covariance, with_label, alive = _standardised(sums, len(old["mask"]))
        if not step or step < self.config.warmup_steps or not alive.any():
            return state
        nodes, start = np.append(alive, True), _label_as_sink(covariance, with_label)
        A, _, history = solve(
            _least_squares,
            (covariance, with_label),
            np.outer(nodes, nodes) & ~np.eye(len(nodes), dtype=bool),
            float(state.hyper["sparsity_weight"]),
            iterations=_ITERATIONS,
            tolerance=_TOLERANCE,
            start=np.asarray(old["graph"].matrix, np.float64) if old["solved"] else start,
            penalty=_FIRST_PENALTY,
        )
        graph = dag.Adjacency(
            *(jnp.asarray(np.maximum(part, 0), old["h"].dtype) for part in (A, -A))
        )
        h, mask = dag.acyclicity_and_mask(graph.matrix)
        # A solved graph's weights are small; at their own scale they would wipe out the head.
        mask = mask / jnp.maximum(jnp.sqrt(jnp.mean(mask**2)), 1e-30)
        penalty = jnp.asarray(history[-1]["penalty"], h.dtype)
        new = {"graph": graph, "mask": mask, "h": h, "penalty": penalty, "solved": jnp.array(True)}
        return state.replace(extra=old | new)

    @property
    def warmup_steps(self) -> int:
        """The warm-up lasts until the graph is first solved."""
        every = self.config.outer_every
        return every * max(math.ceil(self.config.warmup_steps / every), 1)

    def extend(self, algorithm: Algorithm) -> Algorithm:
        every = self.config.outer_every
        refitting = Refitting(summarize=self.summarize, refit=self.refit, every=every)
        return dataclasses.replace(algorithm, refitting=refitting)


def idag_features(
    backbone: Backbone, *, task: Task, config: IdagConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds the variant of iDAG that solves for its graph on all training features.

    Every `config.outer_every` steps (in the paper, an epoch) it minimises `‖V − V Aᵀ‖² + λ‖A‖₁`
    subject to `h(A) = 0`, where each row of V holds an example's features and label.

    It needs `summarize` and `refit`. `fit` calls them.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: An `IdagConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.IdagConfig(outer_every=500)
        >>> algorithm = idag_jax.idag_features(backbone, task=task, config=config)
        >>> algorithm.predict(idag_jax.fit(algorithm, [batch]).state, batch["x"][:, 0]).shape
        (8, 2)
    """
    config = config or IdagConfig()
    if unread := [
        name for name in SPEC.unread if getattr(config, name) != getattr(IdagConfig, name)
    ]:
        warnings.warn(f"idag_features does not read {', '.join(unread)}.", stacklevel=2)
    return _SolvedGraph.build(backbone, task=task, config=config, **shared)


SPEC: AlgorithmSpec = AlgorithmSpec(
    name="idag-features",
    factory=idag_features,
    config=IdagConfig,
    section="idag",
    unread=(
        *("reconstruction_weight", "reconstruction", "prototype_mask", "label_code", "detach_mask"),
        *("constrained", "penalty_growth", "required_progress", "max_penalty"),
        *("graph_learning_rate", "exact_dag", "orient", "constraint", "precision"),
    ),
    defaults={**DEFAULTS, "outer_every": lambda epoch: max(epoch, 100)},
    search={"frozen": SHARED_SEARCH, "fine-tuned": SHARED_SEARCH},
    graph=lambda state: (state.extra["graph"].matrix, state.extra["mask"]),
    batchable=True,
)
