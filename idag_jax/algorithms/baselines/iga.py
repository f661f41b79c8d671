"""Inter-environment gradient alignment (Koyama and Yamaguchi, 2020)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Scalar

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, Metrics, State
from idag_jax.core.descent import Descent, LossReport, pooled
from idag_jax.core.method import Method


@dataclass(frozen=True, kw_only=True)
class IgaConfig(ErmConfig):
    penalty_weight: float = 1000.0
    """λ, the weight of the mismatch between the domains' gradients."""


class Iga(Method):
    """Penalises ``Σₑ ‖∇Rᵉ − ∇R‖²``, over all the parameters."""

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        def gap(by_domain: Array) -> Scalar:
            squares = jnp.square(by_domain - pooled(by_domain, batch))
            return (batch["mask"].any(0) * squares.reshape(len(squares), -1).sum(1)).sum()

        def objective(state: State) -> tuple[Scalar, LossReport]:
            gradients, report = descent.by_domain(state, batch)
            mismatch = optax.tree.sum(jax.tree.map(gap, gradients))
            total = report.metrics["loss"] + state.hyper["penalty_weight"] * mismatch
            metrics = report.metrics | {"mismatch": mismatch, "loss": total}
            return total, report._replace(metrics=metrics)

        gradients, report = descent.gradient(objective, state)
        return descent.apply(state, batch, gradients, report), report.metrics


SPEC = Iga.spec("iga", IgaConfig, search={"penalty_weight": "log10(1, 5)"})
