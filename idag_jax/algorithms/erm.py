"""Empirical risk minimisation: pool the domains and minimise the task's loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import optax
from jaxtyping import PRNGKeyArray

from idag_jax.core.config import Config
from idag_jax.core.contract import Algorithm, Batch, ExtraLoss, State
from idag_jax.core.model import Featurizer, init_linear
from idag_jax.core.step import Features, Head, Outcome, assemble
from idag_jax.core.tasks import Task


@dataclass(frozen=True, kw_only=True)
class ErmConfig(Config):
    """ERM's settings."""

    bottleneck: int = 0
    """The width of iDAG's bottleneck, to compare the two on one network. 0 is none."""


@dataclass(frozen=True)
class LinearHead:
    """A linear classifier on the features, and no penalty."""

    task: Task

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        classifier = init_linear(key, features.shape[-1], self.task.num_outputs, features.dtype)
        return {"classifier": classifier}, {}

    def head(self, state: State) -> Head:
        return state.params["classifier"]

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        return Outcome(self.head(state), 0.0, state.extra, {})

    def project(self, params: Any) -> Any:
        return params


def erm(
    backbone: nn.Module,
    *,
    task: Task,
    num_domains: int | None = None,
    config: ErmConfig | None = None,
    optimizer: optax.GradientTransformation | None = None,
    axis_name: str | None = None,
    extra_losses: Sequence[ExtraLoss] = (),
) -> Algorithm:
    """The baseline: `backbone` and a linear head. The arguments are those of `idag_jax.idag`."""
    config = config or ErmConfig()
    return assemble(
        Featurizer(backbone, config.bottleneck),
        LinearHead(task),
        task=task,
        num_domains=num_domains,
        config=config,
        optimizer=optimizer,
        axis_name=axis_name,
        extra_losses=extra_losses,
    )
