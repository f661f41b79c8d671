"""Adaptive risk minimisation with a context network, ARM-CML (Zhang and others, 2021).

The paper's predictions depend on the test batch. Here a prediction depends on its row alone, so it
uses the training domains' context until `Algorithm.adapt` is given a new domain's rows. The context
joins the features, not the input, so that any backbone serves.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from idag_jax.core.config import ErmConfig, check_fields
from idag_jax.core.contract import Algorithm, Batch, Inputs, State
from idag_jax.core.descent import pooled
from idag_jax.core.method import Method
from idag_jax.core.model import init_linear
from idag_jax.core.numerics import masked_mean
from idag_jax.core.step import Features, Head, Outcome, inference_features

_MOMENTUM = 0.9


@dataclass(frozen=True, kw_only=True)
class ArmConfig(ErmConfig):
    context_width: int = 64
    """The size of a domain's context vector."""

    def __post_init__(self) -> None:
        check_fields(self, counts=["context_width"])


def _contexts(state: State, features: Array) -> Array:
    hidden, last = state.params["context"]
    return last(jax.nn.relu(hidden(features)))


def _head_in_context(state: State, context: Array) -> Head:
    """Returns the linear head, plus a hidden layer in which features and context meet."""
    from_features, last = state.params["adapter"]
    return lambda z: state.params["classifier"](z) + last(jax.nn.relu(from_features(z) + context))


class Arm(Method):
    """Predicts from an example's features and the mean context of its domain's batch."""

    def init(self, key: PRNGKeyArray, features: Features) -> tuple[dict[str, Any], Any]:
        size, width, dtype = features.shape[-1], self.config.context_width, features.dtype
        shapes = (size, width), (width, width), (size, width), (width, self.task.num_outputs)
        layers = [
            init_linear(jax.random.fold_in(key, at), *shape, dtype)
            for at, shape in enumerate(shapes)
        ]
        params = super().init(key, features)[0] | {"context": layers[:2], "adapter": layers[2:]}
        return params, {"context": jnp.zeros(width, dtype)}

    def head(self, state: State) -> Head:
        return _head_in_context(state, state.extra["context"])

    def objective(self, state: State, features: Features, batch: Batch) -> Outcome:
        mask = batch["mask"]
        contexts = masked_mean(_contexts(state, features), mask[..., None], axis=0)
        running_mean = optax.incremental_update(
            pooled(contexts, batch), state.extra["context"], 1 - _MOMENTUM
        )
        return Outcome(_head_in_context(state, contexts), 0.0, {"context": running_mean}, {})

    def adapt(self, state: State, x: Inputs) -> State:
        features = inference_features(self.network, state, x)
        return state.replace(extra={"context": _contexts(state, features).mean(0)})

    def extend(self, algorithm: Algorithm) -> Algorithm:
        return dataclasses.replace(algorithm, adapt=self.adapt)


SPEC = Arm.spec("arm", ArmConfig)
