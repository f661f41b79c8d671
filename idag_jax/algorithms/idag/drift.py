"""`idag-drift`: ERM without the label's children, and without iDAG's graph and prototypes."""

from dataclasses import dataclass
from typing import Any, Unpack

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from idag_jax.algorithms.idag.orientation import Orienting, children_of, typed_like
from idag_jax.core.batches import is_vectors
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import MAX_FEATURES, Backbone, Featurizer, check_width
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared
from idag_jax.core.tasks import Task
from idag_jax.invariance import Children, Thresholds
from idag_jax.invariance.moments import Sums

_MOST_NAMED = 10
_FAINT = 0.01  # A direction with this share of the mean variance is no longer fully whitened.


@dataclass(frozen=True, kw_only=True)
class DriftConfig(ErmConfig):
    """Holds the settings of `idag_drift`. It also has the fields of `ErmConfig`.

    Attributes:
        noise_margin: A child's slopes must vary this many times as much as they would by chance.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> strict = idag_jax.idag_drift(backbone, task=task, config=DriftConfig(noise_margin=5.0))
        >>> int(idag_jax.fit(strict, [batch]).state.extra["input_directions"])
        0
    """

    noise_margin: float = 2.0


class _Network(Featurizer):
    """Maps vector inputs to `(x − centre) @ matrix`, which at first changes nothing."""

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if is_vectors(x) and (width := x.shape[1]) <= MAX_FEATURES:
            zeros = jnp.zeros(width, jnp.promote_types(x.dtype, jnp.float32))
            cleaning = self.variable(
                "drift", "cleaning", lambda: {"centre": zeros, "matrix": jnp.diag(zeros + 1)}
            )
            x = jnp.matmul(
                x - cleaning.value["centre"], cleaning.value["matrix"], precision="highest"
            )
        return super().__call__(x, train)


def _cleaning(children: Children, sums: Sums, whiten: bool) -> dict[str, Any]:
    """Returns the linear map that removes the children, and with `whiten` whitens the rest."""
    width = len(children.centre)
    removal = np.eye(width) - children.read @ children.write.T
    if not whiten:
        return {"centre": children.centre, "matrix": removal}
    covariance = removal.T @ sums.pooled.scatter()[:width, :width] @ removal / sums.pooled.counts
    variances, axes = np.linalg.eigh(covariance)
    whitening = axes / np.sqrt(variances.clip(0) + _FAINT * variances.mean()) @ axes.T
    return {"centre": children.centre, "matrix": removal @ whitening}


class _Drift(Orienting):
    featurizer = _Network
    cleaned = Method.cleaned  # The network removes the children from its inputs.

    def thresholds(self, state: State) -> Thresholds:
        return Thresholds(noise_margin=float(state.hyper["noise_margin"]))

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        check_width(features)
        counts = {name: jnp.int32(0) for name in ("input_directions", "feature_directions")}
        return super().init(key, features)[0], counts

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        (evidence, extra), head = self.explained(state, batch), self.head(state)
        penalty = self.dependence(state, head(features), batch)
        return Outcome(lambda features: head(features) + evidence, penalty, extra, {})

    def without(self, state: State, children: Children, sums: Sums) -> State:
        state, (_, in_inputs) = super().without(state, children, sums), children_of(state)
        if in_inputs:
            cleaning = typed_like(
                {"cleaning": _cleaning(children, sums, not self.explains(state))},
                state.model_state["drift"],
            )
            state = state.replace(model_state=state.model_state | {"drift": cleaning})
        name = "input_directions" if in_inputs else "feature_directions"
        return state.replace(extra=state.extra | {name: jnp.int32(children.count)})


def idag_drift(
    backbone: Backbone, *, task: Task, config: DriftConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds ERM without the label's children: features whose link to it differs between domains.

    It finds and removes them as `idag` does, but learns no graph and has no contrastive loss. Where
    there is no child, it is exactly ERM. In a loop of your own, call `idag_jax.refit`.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: A `DriftConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> x, y, _ = idag_bench.synthetic.flipping_effects([1.0, 3.0], 1000, rng, classes=2)
        >>> drift = idag_jax.idag_drift(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> int(idag_jax.fit(drift, [{"x": x, "y": y}]).state.extra["input_directions"])
        1
    """
    return _Drift.build(backbone, task=task, config=config or DriftConfig(), **shared)


def _report(state: State, columns: list[str]) -> dict[str, Any]:
    """Counts the removed directions and, for a table, names the columns most involved."""
    counts = {name: int(state.extra[name]) for name in ("input_directions", "feature_directions")}
    children, in_inputs = children_of(state)
    weight = np.abs(children.loadings).max(1) * in_inputs
    order = np.argsort(-weight, kind="stable")[:_MOST_NAMED]
    named = [columns[at] for at in order if columns and weight[at] > weight.max() / 2]
    return counts | {"columns": named}


SPEC = AlgorithmSpec(
    name="idag-drift",
    factory=idag_drift,
    config=DriftConfig,
    section="drift",
    children=children_of,
    report=_report,
    batchable=True,
)
