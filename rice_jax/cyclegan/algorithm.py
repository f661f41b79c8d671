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


@dataclass(frozen=True, kw_only=True)
class CycleGanConfig:
    """Holds the settings of `cyclegan`. The defaults are the paper's, for 256×256 images.

    Attributes:
        width: The number of channels in a generator's first layer.
        blocks: The number of residual blocks in a generator.
        halvings: How many times a generator halves the image.
        outer_kernel: The size of a generator's first and last kernels. It must be odd.
        skip: Whether a generator adds its input to its output. It then needs far fewer steps.
        one_generator: Whether one generator and one discriminator serve any number of domains, as
            in StarGAN. A step then trains on two of them, drawn at random, and has no pool.
        crop_size: If above 0, training sees random squares of this side, which is faster.
        discriminator_width: The number of channels in a discriminator's first layer.
        discriminator_halvings: How many times a discriminator halves the image.
        pool_size: How many past fakes are kept to show to each discriminator.
        learning_rate: Adam's rate at the start.
        cycle_weight: The weight of the ℓ1 error after translating to the other domain and back.
        identity_weight: The weight of the ℓ1 change to an image already in the target domain.
            With 0 it is not computed.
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
    skip: bool = False
    one_generator: bool = False
    crop_size: int = 0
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


def _domains(state: State) -> int:
    """Returns the number of domains, which one generator's styles tell."""
    generators = state.params["generators"]
    return len(generators[0]["params"]["Embed_0"]["embedding"]) if len(generators) == 1 else 2


def _cropped(x: Array, side: int, key: PRNGKeyArray) -> Array:
    """Cuts a random square from each row of [batch, domain, ...], if the images are larger."""
    if not 0 < side < min(x.shape[2:4]):
        return x
    corners = jax.random.randint(key, (len(x), 2), 0, jnp.array(x.shape[2:4]) - side + 1)

    def cut(row: Array, corner: Array) -> Array:
        row = jax.lax.dynamic_slice_in_dim(row, corner[0], side, 1)
        return jax.lax.dynamic_slice_in_dim(row, corner[1], side, 2)

    return jax.vmap(cut)(x, corners)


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
        domain 0 and of domain 1. Under `jit`, a style that is not used costs nothing. With
        `one_generator`, both shapes have any number of domains in place of 2.

    Example:
        >>> algorithm = rice_jax.cyclegan.cyclegan(rice_jax.cyclegan.CycleGanConfig.small())
        >>> images = jnp.ones((4, 2, 16, 16, 3))
        >>> state = jax.eval_shape(algorithm.init, jax.random.key(0), {"x": images})
        >>> jax.eval_shape(algorithm.predict, state, images[:, 0]).shape
        (4, 2, 16, 16, 3)
    """
    config = config or CycleGanConfig()
    shared = config.one_generator

    def generator(domains: int) -> Any:
        sizes = config.width, config.blocks, config.halvings, config.outer_kernel
        return Generator(*sizes, config.skip, domains if shared else 1)

    def discriminator(domains: int) -> Any:
        sizes = config.discriminator_width, config.discriminator_halvings
        return Discriminator(*sizes, domains if shared else 1)

    def translate(state: State, images: Array, target: Any) -> Array:
        own, style = (0, target) if shared else (target, 0)
        return generator(_domains(state)).apply(state.params["generators"][own], images, style)

    def judge(state: State, images: Array, domain: Any) -> Array:
        own, score = (0, domain) if shared else (domain, 0)
        network = discriminator(_domains(state))
        return network.apply(state.params["discriminators"][own], images)[..., score]

    adam = optax.scale_by_adam(b1=0.5)
    half = config.decay_steps // 2
    decay = optax.linear_schedule(1.0, 0.0, config.decay_steps - half, half)

    @jax.jit
    def init(key: PRNGKeyArray, batch: Batch) -> State:
        x = batch["x"]
        if x.ndim != 5 or x.shape[1] < 2 or (x.shape[1] > 2 and not shared):
            raise ValueError(
                f"x must be [batch, 2, height, width, channels], not {x.shape}. "
                "More domains need one_generator."
            )
        keys, count, domains = jax.random.split(key, 5), 1 if shared else 2, x.shape[1]
        x = _cropped(x, config.crop_size, key)
        params = {
            "generators": [generator(domains).init(key, x[:, 0]) for key in keys[:count]],
            "discriminators": [discriminator(domains).init(k, x[:, 0]) for k in keys[2:][:count]],
        }
        pooled = jnp.zeros((0 if shared else config.pool_size, *x.shape[2:]), x.dtype)
        empty = Pool(pooled, jnp.zeros((), jnp.int32))
        return State(
            params=params,
            model_state={},
            opt_state=adam.init(params),
            hyper={name: jnp.asarray(v, x.dtype) for name, v in hyper_fields(config).items()},
            step=jnp.zeros((), jnp.int32),
            key=jax.random.key_data(keys[4]),
            extra={"pools": [empty, empty]},
        )

    def loss(params: Any, state: State, x: Array) -> tuple[Scalar, tuple[Any, Metrics]]:
        """Sums the generators' and discriminators' losses. Each has only its own gradient."""
        keys = jax.random.split(key := jax.random.fold_in(state.key, state.step))
        drawn = jax.random.permutation(jax.random.fold_in(key, 2), x.shape[1])[:2]
        pair = tuple(drawn) if shared else (0, 1)
        x = 2 * _cropped(x, config.crop_size, jax.random.fold_in(key, 3)) - 1
        now, fixed = (state.replace(params=p) for p in (params, jax.lax.stop_gradient(params)))
        terms = dict.fromkeys(("adversarial", "cycle", "identity", "discriminator"), jnp.zeros(()))
        pools = []
        for side, (target, origin) in enumerate((pair, pair[::-1])):
            real, source = x[:, target], x[:, origin]
            fake, pool = translate(now, source, target), state.extra["pools"][side]
            pool, past_fake = exchange(pool, jax.lax.stop_gradient(fake), keys[side])
            pools.append(pool)
            terms["adversarial"] += _mse(judge(fixed, fake, target), 1)
            terms["cycle"] += _mae(translate(now, fake, origin), source)
            if config.identity_weight:
                terms["identity"] += _mae(translate(now, real, target), real)
            for images, label in ((real, 1), (past_fake, 0)):
                terms["discriminator"] += _mse(judge(now, images, target), label) / 2
        total = terms["adversarial"] + terms["discriminator"]
        total += sum(state.hyper[f"{name}_weight"] * terms[name] for name in ("cycle", "identity"))
        return total, (pools, terms | {"loss": total})

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        x = jnp.asarray(batch["x"])
        gradients, (pools, metrics) = jax.grad(loss, has_aux=True)(state.params, state, x)
        directions, opt_state = adam.update(gradients, state.opt_state)
        rate = state.hyper["learning_rate"] * decay(state.step)
        return state.replace(
            params=optax.tree.add_scale(state.params, -rate, directions),
            opt_state=opt_state,
            step=state.step + 1,
            extra={"pools": pools},
        ), metrics

    def predict(state: State, x: Array) -> Float[Array, "rows domains height width channels"]:
        styles = [translate(state, 2 * x - 1, target) for target in range(_domains(state))]
        return (jnp.stack(styles, axis=1) + 1) / 2

    return Algorithm(task=Regression(), init=init, step=step, predict=predict)
