"""Deep CORAL (Sun and Saenko, 2016), between all pairs of domains as in DomainBed."""

from dataclasses import dataclass
from typing import Unpack

import jax.numpy as jnp
from jaxtyping import Array, Scalar

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import TRAINS_FEATURES, AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class CoralConfig(ErmConfig):
    """Holds the settings of `coral`. It also has the fields of `ErmConfig`.

    Attributes:
        penalty_weight: λ, the weight of the mismatch between domains.
    """

    penalty_weight: float = 1.0


def moment_mismatch(features: Features, mask: Array) -> Scalar:
    """Computes the mean over pairs of domains of ``‖μᵢ − μⱼ‖²/d + ‖Cᵢ − Cⱼ‖²/d²``.

    The covariances' inner products come from the rows', so no d×d matrix is formed.
    """
    counts, width = mask.sum(0), features.shape[-1]
    means = masked_mean(features, mask[..., None], axis=0)
    centred = (features - means) * (mask / jnp.sqrt(jnp.maximum(counts - 1.0, 1)))[..., None]
    gram = jnp.einsum("aif,bjf->iajb", centred, centred, precision="highest")
    inner = jnp.square(gram).sum((1, 3))
    covariances = (jnp.diag(inner)[:, None] + jnp.diag(inner) - 2 * inner) / width**2
    pairs = jnp.triu(jnp.outer(counts > 1, counts > 1), 1)
    return masked_mean(jnp.square(means[:, None] - means).mean(-1) + covariances, pairs)


class _Coral(Method):
    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        if len(features) < 2:
            raise ValueError("CORAL compares covariances, so a batch needs at least 2 rows.")
        mismatch = moment_mismatch(features, batch["mask"])
        penalty = state.hyper["penalty_weight"] * mismatch
        return Outcome(self.head(state), penalty, state.extra, {"mismatch": mismatch})


def coral(
    backbone: Backbone, *, task: Task, config: CoralConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """Builds Deep CORAL, which aligns the means and covariances of the domains' features.

    It adds `λ · mean(‖μᵢ − μⱼ‖²/d + ‖Cᵢ − Cⱼ‖²/d²)` to ERM's loss, over all pairs of domains i, j,
    for d features. A batch needs at least 2 rows.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: A `CoralConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.CoralConfig(penalty_weight=0.1)
        >>> algorithm = idag_jax.coral(backbone, task=task, config=config)
        >>> "mismatch" in idag_jax.fit(algorithm, [batch]).history[0]
        True
    """
    return _Coral.build(backbone, task=task, config=config or CoralConfig(), **shared)


SPEC = AlgorithmSpec(
    name="coral",
    factory=coral,
    config=CoralConfig,
    defaults=TRAINS_FEATURES,
    search={"penalty_weight": "log10(-1, 1)"},
    least_batch_size=2,
    batchable=True,
)
