"""Group distributionally robust optimisation (Sagawa, Koh, Hashimoto and Liang, 2020)."""

from dataclasses import dataclass
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Batch, State
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Features, Outcome, Shared
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class GroupDroConfig(ErmConfig):
    """Holds the settings of `groupdro`. It also has the fields of `ErmConfig`.

    Attributes:
        step_size: η, the rate at which the domains' weights change.
    """

    step_size: float = 0.01


class _GroupDro(Method):
    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        log_weights = jax.nn.log_softmax(jnp.zeros(features.shape[1], features.dtype))
        return super().init(key, features)[0], {"log_weights": log_weights}

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        """Updates the weights, ``q ← q·exp(ηR)``, and replaces the pooled risk by ``q·R``."""
        losses = self.task.loss(self.head(state)(features), batch["y"])
        risks = masked_mean(losses, batch["mask"], axis=0)
        log_weights = jax.nn.log_softmax(
            state.extra["log_weights"] + state.hyper["step_size"] * jax.lax.stop_gradient(risks)
        )
        robust = jnp.exp(log_weights) @ risks
        excess = state.hyper["supervised_weight"] * (robust - masked_mean(losses, batch["mask"]))
        return Outcome(self.head(state), excess, {"log_weights": log_weights}, {"robust": robust})


def groupdro(
    backbone: Backbone,
    *,
    task: Task,
    config: GroupDroConfig | None = None,
    **shared: Unpack[Shared],
) -> Algorithm:
    """Builds GroupDRO, which gives more weight to the domains with the highest loss.

    With R the domains' mean losses, each step sets `q ← q · exp(ηR)`, normalises q, and
    minimises `q · R`.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: A `GroupDroConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.GroupDroConfig(step_size=0.1)
        >>> algorithm = idag_jax.groupdro(backbone, task=task, config=config)
        >>> "robust" in idag_jax.fit(algorithm, [batch]).history[0]
        True
    """
    return _GroupDro.build(backbone, task=task, config=config or GroupDroConfig(), **shared)


SPEC = AlgorithmSpec(
    name="groupdro",
    factory=groupdro,
    config=GroupDroConfig,
    search={"step_size": "log10(-3, -1)"},
    batchable=True,
)
