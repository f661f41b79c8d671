"""Backbones and algorithms by name."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import optax

import idag_jax
import rice_jax
from idag_bench.config import ModelConfig, RunConfig
from idag_jax.backbones import MLP, ConvNet
from idag_jax.tasks import Task
from idag_jax.training.optimizer import coupled_adam

BACKBONES: dict[str, Callable[[ModelConfig], nn.Module]] = {
    "linear": lambda model: MLP(widths=()),
    "mlp": lambda model: MLP(model.widths or MLP.widths, model.dropout),
    "convnet": lambda model: ConvNet(
        model.widths or ConvNet.widths, model.instance_norm, model.dropout
    ),
}

_BASES: dict[str, Callable[..., idag_jax.Algorithm]] = {"erm": idag_jax.erm, "idag": idag_jax.idag}
_WITH_RICE = {"rice": "erm", "idag+rice": "idag"}
ALGORITHMS = (*_BASES, *_WITH_RICE)


def uses_views(config: RunConfig) -> bool:
    return config.algorithm in _WITH_RICE


def _optimizer(config: RunConfig) -> optax.GradientTransformation:
    decay = (
        optax.cosine_decay_schedule(1.0, config.decay_steps, 0.01) if config.decay_steps else None
    )
    return coupled_adam(config.learning_rate, config.weight_decay, decay)


def build_algorithm(config: RunConfig, task: Task) -> idag_jax.Algorithm:
    base = _WITH_RICE.get(config.algorithm, config.algorithm)
    extra_losses: list[Any] = []
    if uses_views(config):
        extra_losses.append(rice_jax.rice_loss(task=task, config=config.rice))
    return _BASES[base](
        BACKBONES[config.backbone](config.model),
        task=task,
        config=getattr(config, base, None),
        optimizer=_optimizer(config),
        extra_losses=extra_losses,
    )
