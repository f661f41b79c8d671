"""Just train twice (Liu and others, 2021), for a shortcut whose groups are not labelled.

A batch does not say which examples it holds, so the first model is kept, and finds its mistakes
anew in each batch.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from idag_jax.core.config import ErmConfig, check_fields
from idag_jax.core.contract import Batch, Metrics, State
from idag_jax.core.descent import Descent
from idag_jax.core.method import Method
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Outcome, batch_features


@dataclass(frozen=True, kw_only=True)
class JttConfig(ErmConfig):
    first_steps: int = 200
    """T, the steps of the first model. They count toward the run's."""
    upweight: float = 20.0
    """How many times an example counts if the first model gets it wrong."""

    def __post_init__(self) -> None:
        check_fields(self, counts=["first_steps"])


def _model(state: State) -> dict[str, Any]:
    return {"params": state.params, "model_state": state.model_state}


class Jtt(Method):
    """Trains ERM briefly, then starts again with more weight on that model's mistakes.

    `state.extra` is the other model: the starting weights at first, and then the first model.
    """

    needs_classes = True

    def first_state(self, state: State) -> State:
        return state.replace(extra=jax.tree.map(jnp.copy, _model(state)))

    def take_step(self, state: State, batch: Batch, descent: Descent) -> tuple[State, Metrics]:
        is_due, current = state.step == self.config.first_steps, _model(state)
        swapped = optax.tree.where(is_due, (state.extra, current), (current, state.extra))
        return super().take_step(state.replace(**swapped[0], extra=swapped[1]), batch, descent)

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        first, mask = state.replace(**state.extra), batch["mask"]
        since = state.step - self.config.first_steps
        guesses = self.head(first)(batch_features(self.network, first, batch)[0]).argmax(-1)
        wrong = (guesses != batch["y"]) & (since >= 0)
        weights = mask * jnp.where(wrong, state.hyper["upweight"], 1)
        losses = self.task.loss(self.head(state)(features), batch["y"])
        risk = (weights * losses).sum() / jnp.maximum(weights.sum(), 1e-12)
        metrics = {"upweighted": masked_mean(wrong.astype(risk.dtype), mask)}
        return Outcome(self.head(state), 0.0, state.extra, metrics, since == 0, supervised=risk)

    @property
    def warmup_steps(self) -> int:
        return self.config.first_steps


SPEC = Jtt.spec(
    "jtt", JttConfig, search={"first_steps": [100, 200, 400], "upweight": [5.0, 20.0, 50.0, 100.0]}
)
