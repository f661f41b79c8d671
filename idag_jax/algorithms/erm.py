"""Empirical risk minimisation: pool the domains and minimise the task's loss."""

from typing import Unpack

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm
from idag_jax.core.method import Method
from idag_jax.core.model import Backbone
from idag_jax.core.spec import AlgorithmSpec
from idag_jax.core.step import Shared
from idag_jax.core.tasks import Task


def erm(
    backbone: Backbone, *, task: Task, config: ErmConfig | None = None, **shared: Unpack[Shared]
) -> Algorithm:
    """The baseline: trains `backbone` and a linear head on all domains pooled."""
    return Method.build(backbone, task=task, config=config, **shared)


SPEC = AlgorithmSpec(name="erm", factory=erm, batchable=True)
