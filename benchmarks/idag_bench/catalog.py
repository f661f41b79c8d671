"""Backbones and algorithms by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import optax

import idag_jax
import rice_jax
from idag_bench.config import RunConfig
from idag_jax.backbones import MLP, ConvNet, pretrained
from idag_jax.backbones.pretrained import PUBLISHED
from idag_jax.tasks import Task
from idag_jax.training.optimizer import coupled_adam

BACKBONES = ("linear", "mlp", "convnet", *PUBLISHED)

_BASES: dict[str, tuple[Callable[..., idag_jax.Algorithm], str | None]] = {
    "erm": (idag_jax.erm, None),
    "idag": (idag_jax.idag, "idag"),
    "idag-drift": (idag_jax.idag_drift, "drift"),
    "idag-features": (idag_jax.idag_features, "idag"),
}
"""Each factory, and the section of the settings that is its config."""
_WITH_RICE = {"rice": "erm", "idag+rice": "idag"}
ALGORITHMS = (*_BASES, *_WITH_RICE)


def uses_views(config: RunConfig) -> bool:
    return config.algorithm in _WITH_RICE


def _optimizer(config: RunConfig) -> optax.GradientTransformation:
    decay = (
        optax.cosine_decay_schedule(1.0, config.decay_steps, 0.01) if config.decay_steps else None
    )
    return coupled_adam(config.learning_rate, config.weight_decay, decay)


def build_backbone(config: RunConfig, weights: Path | None) -> nn.Module:
    model = config.model
    dtype = None if model.dtype == "float32" else model.dtype
    if config.backbone in PUBLISHED:
        return pretrained(
            config.backbone,
            weights=weights,
            image_size=config.image_size,
            dropout=model.dropout,
            freeze_statistics=model.freeze_statistics,
            dtype=dtype,
        )
    if config.backbone == "convnet":
        return ConvNet(model.widths or ConvNet.widths, model.instance_norm, model.dropout, dtype)
    return MLP(
        () if config.backbone == "linear" else model.widths or MLP.widths, model.dropout, dtype
    )


def build_algorithm(
    config: RunConfig, task: Task, weights: Path | None = None
) -> idag_jax.Algorithm:
    """With `frozen`, the algorithm is given the backbone's features, not the inputs."""
    head = MLP(config.model.widths or (), config.model.dropout)
    factory, section = _BASES[_WITH_RICE.get(config.algorithm, config.algorithm)]
    extra_losses: list[Any] = []
    if uses_views(config):
        extra_losses.append(rice_jax.rice_loss(task=task, config=config.rice))
    return factory(
        head if config.frozen else build_backbone(config, weights),
        task=task,
        config=section and getattr(config, section),
        optimizer=_optimizer(config),
        extra_losses=extra_losses,
    )
