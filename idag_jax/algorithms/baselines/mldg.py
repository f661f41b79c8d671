"""Meta-learning for domain generalization (Li, Yang, Song and Hospedales, 2018)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Scalar

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Batch, Metrics, State
from idag_jax.core.descent import Descent, LossReport, domains_of
from idag_jax.core.method import Method


@dataclass(frozen=True, kw_only=True)
class MldgConfig(ErmConfig):
    meta_weight: float = 1.0
    """β, the weight of the held-out domain."""
    inner_rate: float = 0.01
    """α, the size of the trial step. It is plain gradient descent, whatever the optimiser."""


class Mldg(Method):
    """Descends ``F(θ) + β·G(θ − α∇F(θ))``, with the exact second derivative.

    G is the loss in one random domain and F in the others, each times its share of the rows.
    """

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        if (domains := batch["mask"].shape[1]) == 1:
            return super().take_step(state, batch, descent)
        order = jax.random.permutation(self.step_key(state), domains)
        held, rest = domains_of(batch, order[:1]), domains_of(batch, order[1:])
        share = held["mask"].sum().astype(state.hyper["inner_rate"].dtype) / jnp.maximum(
            batch["mask"].sum(), 1
        )

        def objective(state: State) -> tuple[Scalar, LossReport]:
            gradient, report = descent.gradient(lambda at: descent.loss(at, rest), state)
            ahead = optax.tree.add_scale(state.params, -state.hyper["inner_rate"], gradient)
            meta_test, _ = descent.loss(state.replace(params=ahead), held)
            weight = share * state.hyper["meta_weight"]
            total = (1 - share) * report.metrics["loss"] + weight * meta_test
            metrics = report.metrics | {"meta_test": meta_test, "loss": total}
            return total, report._replace(metrics=metrics)

        gradients, report = descent.gradient(objective, state)
        return descent.apply(state, batch, gradients, report), report.metrics


SPEC = Mldg.spec("mldg", MldgConfig, search={"meta_weight": "log10(-1, 1)"})
