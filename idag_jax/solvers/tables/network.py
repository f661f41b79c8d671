"""The network candidate: small perceptrons on a table's ramps, trained together under `vmap`."""

from threading import Event
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from idag_jax.solvers.progress import tick
from idag_jax.solvers.tables.ramps import Ramps
from idag_jax.solvers.training_set import TrainingSet, is_regression

_MEMBERS = 4
_WIDTH = 64
_BATCH = 128
_LEARNING_RATE = 1e-2
_WEIGHT_DECAY = 0.3
_FULL_EPOCHS_UP_TO = 10_000  # Rows. Past this, the steps grow with their square root.
_STEPS_PER_CALL = 50
_PADDING = 32  # Folds have slightly different numbers of ramps. Padded, they share a program.


class Networks(NamedTuple):
    """Holds the weights of an ensemble of networks. Each bias is the last row of its matrix."""

    first: Float[Array, "members ramps+1 width"]
    second: Float[Array, "members width+1 width"]
    last: Float[Array, "members width+1 outputs"]

    def __call__(self, basis: Any) -> Any:
        """Maps [rows, ramps] to [members, rows, outputs], in NumPy or JAX."""
        hidden = basis
        for layer in (self.first, self.second):
            hidden = hidden @ layer[..., :-1, :] + layer[..., -1:, :]
            hidden = hidden * (hidden > 0)
        return hidden @ self.last[..., :-1, :] + self.last[..., -1:, :]


_ADAM = optax.scale_by_adam(b2=0.95)


@jax.jit
def _train(state: Any, ramps: Ramps, x: Array, y: Array, rates: Array) -> Any:
    """Takes a step of AdamW on each of the [steps, batch, ...] rows."""

    def loss(networks: Networks, x: Array, y: Array) -> Array:
        outputs = jax.vmap(Networks.__call__, (0, None))(networks, ramps(x))
        if jnp.issubdtype(y.dtype, jnp.floating):
            return jnp.square(outputs[..., 0] - y).mean()
        return -jnp.mean(jax.nn.log_softmax(outputs) * jax.nn.one_hot(y, outputs.shape[-1]))

    def step(state: Any, inputs: Any) -> tuple[Any, None]:
        (networks, moments), (x, y, rate) = state, inputs
        updates, moments = _ADAM.update(jax.grad(loss)(networks, x, y), moments)
        networks = jax.tree.map(lambda w, u: w - rate * (u + _WEIGHT_DECAY * w), networks, updates)
        return (networks, moments), None

    return jax.lax.scan(step, state, (x, y, rates))[0]


def fit_networks(
    data: TrainingSet,
    ramps: Ramps,
    outputs: int,
    epochs: float,
    seed: int,
    stop: Event | None = None,
) -> Networks:
    """Trains the ensemble for a fixed number of epochs, or until another thread sets `stop`.

    There is no early stopping, since a validation set from the same domains would say little.
    """
    rng, count, size = np.random.default_rng(seed), len(data.y), len(ramps.feature)
    padded = Ramps(*(np.pad(field, (0, -size % _PADDING)) for field in ramps))

    def layer(inputs: int, width: int, scale: float) -> Any:
        weights = rng.normal(0, scale / np.sqrt(inputs), (_MEMBERS, inputs + 1, width))
        return weights.astype(np.float32)

    networks = Networks(
        layer(len(padded.feature), _WIDTH, 1), layer(_WIDTH, _WIDTH, 1), layer(_WIDTH, outputs, 0.1)
    )
    epochs *= min(1, (_FULL_EPOCHS_UP_TO / count) ** 0.5)
    calls = int(np.ceil(epochs * count / _BATCH / _STEPS_PER_CALL))
    shape = (calls, _STEPS_PER_CALL, _BATCH)
    order = np.concatenate([rng.permutation(count) for _ in range(np.prod(shape) // count + 1)])
    progress = np.linspace(0, 1, calls * _STEPS_PER_CALL + 2)[1:-1].reshape(calls, -1)
    rates = _LEARNING_RATE * np.minimum(progress / 0.1, (1 - progress) / 0.9).astype(np.float32)
    y = data.y.astype(np.float32 if is_regression(data.y) else np.int32)
    zeros = jax.tree.map(np.zeros_like, networks)
    state = networks, optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros)
    for rows, rate in zip(order[: np.prod(shape)].reshape(shape), rates, strict=True):
        if stop and stop.is_set():
            break
        tick()
        state = jax.block_until_ready(_train(state, padded, data.x[rows], y[rows], rate))
    first, second, last = map(np.asarray, state[0])
    return Networks(np.delete(first, np.s_[size:-1], axis=1), second, last)  # type: ignore[arg-type]
