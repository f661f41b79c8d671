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
    """GroupDRO's settings."""

    step_size: float = 0.01
    """The η of the domains' weights."""


class _GroupDro(Method):
    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        log_weights = jax.nn.log_softmax(jnp.zeros(features.shape[1], features.dtype))
        return super().init(key, features)[0], {"log_weights": log_weights}

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        """``q ← q·exp(ηR)``, normalised; and then ``q·R`` in place of the pooled risk."""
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
    """Leans towards the domains that do worst. The arguments are those of `idag_jax.idag`."""
    return _GroupDro.build(backbone, task=task, config=config or GroupDroConfig(), **shared)


SPEC = AlgorithmSpec(
    name="groupdro",
    factory=groupdro,
    config=GroupDroConfig,
    search={"step_size": "log10(-3, -1)"},
    batchable=True,
)
