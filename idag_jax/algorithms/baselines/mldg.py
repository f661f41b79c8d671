"""Meta-learning for domain generalization (Li, Yang, Song and Hospedales, 2018)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Scalar

from idag_jax.core.config import ErmConfig, check_fields
from idag_jax.core.contract import Batch, Metrics, State
from idag_jax.core.descent import Descent, LossReport, domains_of, pooled
from idag_jax.core.method import Method
from idag_jax.core.optimizer import with_schedules_at


@dataclass(frozen=True, kw_only=True)
class MldgConfig(ErmConfig):
    meta_weight: float = 1.0
    """β, the weight of the held-out domains."""
    held_out: int = 2
    """How many domains are held out in a step. At least one is left to train."""
    second_order: bool = False
    """True is the paper's form, with one held-out domain and exact second derivatives."""
    inner_rate: float = 0.01
    """With `second_order`, α: the size of the trial step, which is plain gradient descent."""

    def __post_init__(self) -> None:
        check_fields(self, ("held_out",))


class Mldg(Method):
    """Descends ``F(θ) + β·G(θ′)``, for training and held-out losses F and G, and a step θ′ on F."""

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        if (domains := batch["mask"].shape[1]) == 1:
            return super().take_step(state, batch, descent)
        order = jax.random.permutation(self.step_key(state), domains)
        gradient = self._second_order if self.config.second_order else self._first_order
        gradients, report = gradient(state, batch, descent, order)
        return descent.apply(state, batch, gradients, report), report.metrics

    def _first_order(
        self, state: State, batch: Batch, descent: Descent, order: Array
    ) -> tuple[Any, LossReport]:
        """Computes DomainBed's gradient, which pairs each training domain with a held-out one.

        θ′ is the first step of a new optimiser, and is taken as a constant. The pairs' sum is
        divided by the number of all domains.
        """
        trained = order[: max(len(order) - self.config.held_out, 1)]
        held = jnp.resize(order[len(trained) :], trained.shape)
        fresh = with_schedules_at(descent.transform.init(state.params), state.step)
        beta = state.hyper["meta_weight"]

        def of_pair(first: Array, second: Array) -> tuple[Any, LossReport]:
            seen, unseen = domains_of(batch, first[None]), domains_of(batch, second[None])
            gradient, report = descent.gradient(lambda at: descent.loss(at, seen), state)
            ahead = descent.apply(state.replace(opt_state=fresh), seen, gradient, report)
            meta_gradient, meta = descent.gradient(lambda at: descent.loss(at, unseen), ahead)
            loss = (
                (report.metrics["loss"] + beta * meta.metrics["loss"]) * len(trained) / len(order)
            )
            metrics = report.metrics | {"meta_test": meta.metrics["loss"], "loss": loss}
            gradient = optax.tree.add_scale(gradient, beta, meta_gradient)
            return gradient, report._replace(metrics=metrics)

        gradients, reports = jax.vmap(of_pair)(trained, held)
        gradients = jax.tree.map(lambda by_pair: by_pair.sum(0) / len(order), gradients)
        return gradients, pooled(reports, domains_of(batch, trained))

    def _second_order(
        self, state: State, batch: Batch, descent: Descent, order: Array
    ) -> tuple[Any, LossReport]:
        """Computes the paper's gradient, with F and G each weighted by its share of the rows."""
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

        return descent.gradient(objective, state)


SPEC = Mldg.spec("mldg", MldgConfig, search={"meta_weight": "log10(-1, 1)"})
