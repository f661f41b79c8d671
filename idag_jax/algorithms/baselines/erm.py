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
    """Builds empirical risk minimisation, the baseline that pools all domains.

    It trains the backbone φ and a linear head w on `mean(loss(w(φ(x)), y))`.

    Args:
        backbone: A Flax module from [rows, ...] to [rows, features].
        task: `Classification(n)` or `Regression()`.
        config: An `ErmConfig`, or None for the defaults.
        **shared: The other keywords of `idag_jax.idag`, such as `optimizer`.

    Returns:
        An `Algorithm`, to pass to `fit`.

    Example:
        >>> backbone, task = idag_jax.backbones.MLP((8,)), idag_jax.Classification(2)
        >>> config = idag_jax.ErmConfig(bottleneck=16)
        >>> algorithm = idag_jax.erm(backbone, task=task, config=config)
        >>> algorithm.predict(idag_jax.fit(algorithm, [batch]).state, batch["x"][:, 0]).shape
        (8, 2)
    """
    return Method.build(backbone, task=task, config=config, **shared)


SPEC = AlgorithmSpec(name="erm", factory=erm, batchable=True)

PLUS_PLUS = AlgorithmSpec(
    name="erm++",
    section="erm",
    factory=erm,
    batchable=True,
    run_defaults={
        "average_from": 600,
        "fine-tuned": {"head_first": 500, "steps": 5001, "model.freeze_statistics": False},
    },
)
"""ERM++ (Teterwak and others, 2023), with DomainBed's numbers. It differs only in how it is run."""
