"""CycleGAN as an `Algorithm`, so that `idag_jax.fit` shards, saves and resumes it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from idag_jax import Algorithm, Regression, State
from idag_jax.core.config import check_fields, hyper_fields
from idag_jax.core.contract import Batch, Metrics
from rice_jax.cyclegan.networks import Discriminator, Generator
from rice_jax.cyclegan.pool import Pool, exchange

_DOMAINS = (0, 1)


@dataclass(frozen=True, kw_only=True)
class CycleGanConfig:
    """Holds the settings of `cyclegan`. The defaults are the paper's, for 256×256 images.

    Attributes:
        width: The number of channels in a generator's first layer.
        blocks: The number of residual blocks in a generator.
        halvings: How many times a generator halves the image.
        outer_kernel: The size of a generator's first and last kernels. It must be odd.
        discriminator_width: The number of channels in a discriminator's first layer.
        discriminator_halvings: How many times a discriminator halves the image.
        pool_size: How many past fakes are kept to show to each discriminator.
        learning_rate: Adam's rate at the start.
        cycle_weight: The weight of the ℓ1 error after translating to the other domain and back.
        identity_weight: The weight of the ℓ1 change to an image already in the target domain.
        decay_steps: The rate is constant for half of these steps, then falls linearly to 0.

    Example:
        >>> config = rice_jax.cyclegan.CycleGanConfig.small(blocks=1)
        >>> algorithm, images = rice_jax.cyclegan.cyclegan(config), jnp.ones((4, 2, 16, 16, 3))
        >>> sorted(jax.eval_shape(algorithm.init, jax.random.key(0), {"x": images}).params)
        ['discriminators', 'generators']
    """

    width: int = 64
    blocks: int = 9
    halvings: int = 2
    outer_kernel: int = 7
    discriminator_width: int = 64
    discriminator_halvings: int = 3
    pool_size: int = 50

    learning_rate: float = 2e-4
    cycle_weight: float = 10.0
    identity_weight: float = 5.0
    decay_steps: int = 200_000

    def __post_init__(self) -> None:
        check_fields(self, ("width", "discriminator_width", "decay_steps"))
        if self.outer_kernel % 2 == 0:
            raise ValueError("outer_kernel must be odd.")

    @classmethod
    def small(cls, **changes: Any) -> "CycleGanConfig":
        """Returns settings for a CPU and images of up to about 64×64, with any `changes`."""
        generator: Any = {"width": 8, "blocks": 2, "halvings": 1, "outer_kernel": 3}
        discriminator = {"discriminator_width": 16, "discriminator_halvings": 2}
        training = {"learning_rate": 2e-3, "decay_steps": 2000}
        return cls(**(generator | discriminator | training | changes))


def _mse(scores: Array, target: float) -> Scalar:
    return jnp.mean(jnp.square(scores - target))


def _mae(left: Array, right: Array) -> Scalar:
    return jnp.mean(jnp.abs(left - right))


def cyclegan(config: CycleGanConfig | None = None) -> Algorithm:
    """Builds a CycleGAN, which learns to translate images between two domains without labels.

    The generators G and F minimise a least-squares adversarial loss, plus
    `cycle_weight · ‖F(G(x)) − x‖₁ + identity_weight · ‖F(x) − x‖₁`, in both directions.

    Args:
        config: A `CycleGanConfig`, or None for the defaults.

    Returns:
        An `Algorithm`. Its batches hold `x`, [batch, 2, height, width, channels], from 0 to 1.
        `predict(state, x)` gives [rows, 2, height, width, channels]: each image in the style of
        domain 0 and of domain 1. Under `jit`, a style that is not used costs nothing.

    Example:
        >>> algorithm = rice_jax.cyclegan.cyclegan(rice_jax.cyclegan.CycleGanConfig.small())
        >>> images = jnp.ones((4, 2, 16, 16, 3))
        >>> state = jax.eval_shape(algorithm.init, jax.random.key(0), {"x": images})
        >>> jax.eval_shape(algorithm.predict, state, images[:, 0]).shape
        (4, 2, 16, 16, 3)
    """
    config = config or CycleGanConfig()
    generator: Any = Generator(config.width, config.blocks, config.halvings, config.outer_kernel)
    discriminator: Any = Discriminator(config.discriminator_width, config.discriminator_halvings)
    adam = optax.scale_by_adam(b1=0.5)
    half = config.decay_steps // 2
    decay = optax.linear_schedule(1.0, 0.0, config.decay_steps - half, half)

    @jax.jit
    def init(key: PRNGKeyArray, batch: Batch) -> State:
        x = batch["x"]
        if x.ndim != 5 or x.shape[1] != 2:
            raise ValueError(f"x must be [batch, 2, height, width, channels], not {x.shape}.")
        keys = jax.random.split(key, 5)
        params = {
            "generators": [generator.init(key, x[:, 0]) for key in keys[:2]],
            "discriminators": [discriminator.init(key, x[:, 0]) for key in keys[2:4]],
        }
        empty = Pool(jnp.zeros((config.pool_size, *x.shape[2:]), x.dtype), jnp.zeros((), jnp.int32))
        return State(
            params=params,
            model_state={},
            opt_state=adam.init(params),
            hyper={name: jnp.asarray(v, x.dtype) for name, v in hyper_fields(config).items()},
            step=jnp.zeros((), jnp.int32),
            key=jax.random.key_data(keys[4]),
            extra={"pools": [empty, empty]},
        )

    def loss(params: Any, state: State, real: list[Array]) -> tuple[Scalar, tuple[Any, Metrics]]:
        """Sums the generators' and discriminators' losses. Each has only its own gradient."""
        keys = jax.random.split(jax.random.fold_in(state.key, state.step))
        terms = dict.fromkeys(("adversarial", "cycle", "identity", "discriminator"), jnp.zeros(()))
        pools = []
        for target in _DOMAINS:
            forward, backward = params["generators"][target], params["generators"][1 - target]
            critic, source = params["discriminators"][target], real[1 - target]
            fake, pool = generator.apply(forward, source), state.extra["pools"][target]
            pool, past_fake = exchange(pool, jax.lax.stop_gradient(fake), keys[target])
            pools.append(pool)
            scores = discriminator.apply(jax.lax.stop_gradient(critic), fake)
            terms["adversarial"] += _mse(scores, 1)
            terms["cycle"] += _mae(generator.apply(backward, fake), source)
            terms["identity"] += _mae(generator.apply(forward, real[target]), real[target])
            for images, label in ((real[target], 1), (past_fake, 0)):
                terms["discriminator"] += _mse(discriminator.apply(critic, images), label) / 2
        total = terms["adversarial"] + terms["discriminator"]
        total += sum(state.hyper[f"{name}_weight"] * terms[name] for name in ("cycle", "identity"))
        return total, (pools, terms | {"loss": total})

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        real = [2 * batch["x"][:, domain] - 1 for domain in _DOMAINS]
        gradients, (pools, metrics) = jax.grad(loss, has_aux=True)(state.params, state, real)
        directions, opt_state = adam.update(gradients, state.opt_state)
        rate = state.hyper["learning_rate"] * decay(state.step)
        return state.replace(
            params=optax.tree.add_scale(state.params, -rate, directions),
            opt_state=opt_state,
            step=state.step + 1,
            extra={"pools": pools},
        ), metrics

    def predict(state: State, x: Array) -> Float[Array, "rows 2 height width channels"]:
        styles = [generator.apply(params, 2 * x - 1) for params in state.params["generators"]]
        return (jnp.stack(styles, axis=1) + 1) / 2

    return Algorithm(task=Regression(), init=init, step=step, predict=predict)
