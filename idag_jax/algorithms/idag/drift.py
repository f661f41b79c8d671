"""`idag-drift`, which finds the label's effects by how their prototypes move between domains.

The network trains as under ERM. Drifting directions are removed from vector inputs before training,
since strong effects would keep it from ever learning the causes, and from its features afterwards,
where the head is then fitted anew.
"""

from dataclasses import dataclass
from typing import Any, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from idag_jax.algorithms.idag.drift_directions import (
    ClassMoments,
    Cleaning,
    Floats,
    find_drift,
    no_cleaning,
)
from idag_jax.algorithms.idag.prototypes import class_members, num_prototypes
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone, Featurizer, Linear, check_width
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Head, Outcome, Shared, features_in_use
from idag_jax.core.tasks import Classification, Task

_MOST_INPUTS = 4096
_MOST_NAMED = 10


@dataclass(frozen=True, kw_only=True)
class DriftConfig(ErmConfig):
    """Holds the settings of `idag_drift`. It also has the fields of `ErmConfig`.

    Attributes:
        noise_margin: How many standard deviations beyond sampling noise a direction must drift.
        least_ratio: Drift that does not merely rescale the contrast between classes is removed
            only if that contrast has this many times the drift's energy.
        regression_bins: How many quantile bins of a regression target stand in for classes.

    Example:
        >>> idag_jax.DriftConfig(noise_margin=3.0).noise_margin
        3.0
    """

    noise_margin: float = 2.0
    least_ratio: float = 8.0
    regression_bins: int = 4


class _Network(Featurizer):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if x.ndim == 2 and x.shape[1] <= _MOST_INPUTS:
            dtype = jnp.promote_types(x.dtype, jnp.float32)
            cleaning = self.variable(
                "drift",
                "cleaning",
                lambda: Cleaning(*(jnp.asarray(part, dtype) for part in no_cleaning(x.shape[1]))),  # type: ignore[arg-type]
            ).value
            x = jnp.matmul(x - cleaning.centre, cleaning.matrix, precision="highest")
        return super().__call__(x, train)


def _moments(values: Array, members: Array) -> ClassMoments:
    values = values * members.sum(-1, keepdims=True)
    totals = jnp.einsum("bdc,bdf->dcf", members, values, precision="highest")
    products = jnp.einsum("bdf,bdg->fg", values, values, precision="highest")
    return ClassMoments(members.sum(0), totals, products)  # type: ignore[arg-type]


def _discriminant(moments: ClassMoments, stable: Floats, weights: Any) -> tuple[Floats, Floats]:
    """Fits a head by linear discriminant analysis, which cannot exploit hidden drift."""
    counts = moments.counts
    means = moments.totals.sum(0) / np.maximum(counts.sum(0), 1)[:, None] @ stable
    slopes = np.linalg.pinv(stable.T @ moments.within @ stable, 1e-8, hermitian=True) @ means.T
    shares = np.mean(counts / np.maximum(counts.sum(1, keepdims=True), 1), axis=0) * (weights or 1)
    return stable @ slopes, np.log(np.maximum(shares, 1e-30)) - np.sum(means * slopes.T, axis=1) / 2


def _least_squares(
    moments: ClassMoments, stable: Floats, with_target: Floats
) -> tuple[Floats, Floats]:
    rows = moments.counts.sum()
    mean, target_mean = moments.totals.sum((0, 1)) / rows, with_target[-1:] / rows
    covariance = stable.T @ (moments.products / rows - np.outer(mean, mean)) @ stable
    in_common = stable.T @ (with_target[:-1] / rows - mean * target_mean)
    kernel = stable @ np.linalg.pinv(covariance, 1e-8, hermitian=True) @ in_common[:, None]
    return kernel, target_mean - mean @ kernel


class _Drift(Method):
    featurizer = _Network

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        check_width(features)
        params, _ = super().init(key, features)
        return params, {
            "stable_head": jax.tree.map(jnp.zeros_like, params["classifier"]),
            "input_directions": jnp.zeros((), jnp.int32),
            "feature_directions": jnp.zeros((), jnp.int32),
            "notes": {"undecided": jnp.zeros(2, jnp.int32)},  # Of the inputs and of the features.
        }

    def head(self, state: State) -> Head:
        heads = state.extra["stable_head"], state.params["classifier"]
        refitted = state.extra["feature_directions"] > 0
        return jax.tree.map(lambda stable, plain: jnp.where(refitted, stable, plain), *heads)

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        return Outcome(state.params["classifier"], 0.0, state.extra, {})

    def summarize(self, state: State, batch: Batch) -> dict[str, Any]:
        features, batch = features_in_use(self.network, state, batch)
        classes = num_prototypes(self.task, self.config.regression_bins)
        members = class_members(self.task, batch, classes, features.dtype)
        sums: dict[str, Any] = {"features": _moments(features, members)}
        if "drift" in state.model_state:
            sums["inputs"] = _moments(batch["x"], members)
        if not isinstance(self.task, Classification):
            y = batch["y"].reshape(batch["mask"].shape)
            sums["with_target"] = jnp.append(jnp.einsum("bd,bdf->f", y, features), y.sum())
        return sums

    def _refit(self, step: Any, hyper: Any, sums: Any, before: Any) -> Any:
        sums = jax.tree.map(lambda total: np.asarray(total, np.float64), sums)
        extra, variables = dict(before[0]), before[1]
        settings = float(hyper["noise_margin"]), float(hyper["least_ratio"])
        undecided = np.array(extra["notes"]["undecided"])
        extra["notes"] = {"undecided": undecided}
        if step > 0:
            found = find_drift(sums["features"], *settings)
            extra["feature_directions"], _, stable, undecided[1] = found
            if isinstance(self.task, Classification):
                head = _discriminant(sums["features"], stable, self.task.class_weights)
            else:
                head = _least_squares(sums["features"], stable, sums["with_target"])
            extra["stable_head"] = Linear(*head)  # type: ignore[arg-type]
        elif "inputs" in sums:
            extra["input_directions"], cleaning, _, undecided[0] = find_drift(
                sums["inputs"], *settings
            )
            variables = {"cleaning": cleaning}
        return jax.tree.map(lambda new, old: np.asarray(new, old.dtype), (extra, variables), before)

    def refit(self, state: State, sums: Any) -> State:
        """Fits the inputs' cleaning at step 0, and the head later. It runs on the host.

        To `jit` it over several devices, give `out_shardings`: a callback fills only the first.
        """
        before = state.extra, state.model_state.get("drift", {})
        arguments = state.step, state.hyper, sums, before
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            after = jax.pure_callback(self._refit, before, *arguments, vmap_method="sequential")
        else:
            after = self._refit(*arguments)
        extra, variables = after
        model_state = state.model_state | ({"drift": variables} if variables else {})
        return state.replace(extra=extra, model_state=model_state)

    def algorithm_fields(self) -> dict[str, Any]:
        return {"for_validation": uncorrected, "summarize": self.summarize, "refit": self.refit}


def idag_drift(
    backbone: Backbone, *, task: Task, config: DriftConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds a model that ignores the directions in which class means move between domains.

    Such drift marks an effect of the label rather than a cause. The network trains as under ERM;
    drifting directions are removed from vector inputs before training, and from the features
    afterwards. Where it finds nothing to remove, it is exactly ERM.

    It needs `summarize` and `refit` before the first step and before predicting. `fit` calls them.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: A `DriftConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.DriftConfig(noise_margin=3.0)
        >>> algorithm = idag_jax.idag_drift(backbone, task=task, config=config)
    """
    return _Drift.build(backbone, task=task, config=config or DriftConfig(), **shared)


def uncorrected(state: State) -> State:
    """Returns the state with its trained head in place of the refitted one.

    Select checkpoints with this state. Validation data holds the shortcut too, so it would favour
    the checkpoints at which the correction failed.
    """
    count = jnp.zeros_like(state.extra["feature_directions"])
    return state.replace(extra=state.extra | {"feature_directions": count})


def _report(state: State, columns: list[str]) -> dict[str, Any]:
    """Counts the removed directions and, for a table, names the columns most involved."""
    inputs, features = (int(state.extra[f"{part}_directions"]) for part in ("input", "feature"))
    named = []
    if columns and inputs:
        weight = np.asarray(state.model_state["drift"]["cleaning"].loadings)
        order = np.argsort(-weight, kind="stable")[:_MOST_NAMED]
        named = [columns[i] for i in order if weight[i] > weight.max() / 2]
    mostly = f" (mostly {', '.join(named)})" if named else ""
    summary = f"Directions removed: {inputs} of the inputs{mostly}, {features} of the features."
    if not inputs + features:
        summary = "No drift looked like an effect of the label, so this model is ERM's."
    undecided = int(np.max(state.extra["notes"]["undecided"]))
    if undecided and not inputs + features:
        summary = (
            f"Class means drift in {undecided} directions, but these training domains cannot tell "
            "a shortcut from a change of style. Nothing was removed, so this model is ERM's."
        )
    counts = {
        "undecided_directions": undecided,
        "input_directions": inputs,
        "feature_directions": features,
    }
    return counts | {"columns": named, "summary": summary}


SPEC = AlgorithmSpec(
    name="idag-drift",
    factory=idag_drift,
    config=DriftConfig,
    section="drift",
    report=_report,
    batchable=True,
)
