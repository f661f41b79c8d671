"""Someone's own method, and a view."""

import jax

import idag_jax

small_logits = idag_jax.penalized(
    "small-logits",
    lambda features, outputs, batch, hyper: hyper["weight"] * (outputs**2).mean(),
    weight=0.01,
)


def jitter(key, x, scale=0.1):
    return x + scale * jax.random.normal(key, x.shape)
