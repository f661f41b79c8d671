"""The built-in algorithms, with settings that reach every branch in a few steps."""

import dataclasses
import functools
import pkgutil

import jax

import idag_jax
import rice_jax
from idag_bench.settings.registry import ALGORITHMS, BASELINES
from idag_jax import IdagConfig

IDAG = IdagConfig(warmup_steps=1, outer_every=2)
OPTIONS = dataclasses.replace(
    IDAG, reconstruction="cosine", prototype_mask="ancestors", label_code="index", detach_mask=False
)
ANNEALED = {"anneal_steps": 3.0, "penalty_weight": 2.0}
ADVERSARY = {"discriminator_width": 8, "gradient_penalty": 0.1}


def jitter(key, x):
    return x + jax.random.normal(key, x.shape, x.dtype)


def idag_with_rice(backbone, *, task, **options):
    """With the options that the plain entries leave at their defaults."""
    config = rice_jax.RiceConfig(maximum="batch")
    extra = rice_jax.rice_loss(task=task, views=jitter, config=config)
    return idag_jax.idag(backbone, task=task, config=OPTIONS, extra_losses=[extra], **options)


FACTORIES = {
    "erm": idag_jax.erm,
    "idag": functools.partial(idag_jax.idag, config=IDAG),
    "idag-drift": idag_jax.idag_drift,
    "idag-features": functools.partial(idag_jax.idag_features, config=IDAG),
    "rice": functools.partial(rice_jax.rice, views=jitter),
    "idag+rice": idag_with_rice,
    "irm": functools.partial(idag_jax.irm, config=idag_jax.IrmConfig(**ANNEALED)),
    "vrex": functools.partial(idag_jax.vrex, config=idag_jax.VrexConfig(**ANNEALED)),
    "groupdro": idag_jax.groupdro,
    "dann": functools.partial(idag_jax.dann, config=idag_jax.DannConfig(**ADVERSARY)),
    "mtl": idag_jax.mtl,
    "coral": idag_jax.coral,
}

FURTHER_BASELINES = [name for name in BASELINES if name not in FACTORIES]
"""These are tested in tests/idag_jax/algorithms/baselines."""

FACTORIES |= {
    name: pkgutil.resolve_name(ALGORITHMS[name])
    for name in ALGORITHMS
    if name not in (*FACTORIES, *FURTHER_BASELINES)
    and isinstance(pkgutil.resolve_name(ALGORITHMS[name]), idag_jax.AlgorithmSpec)
}
