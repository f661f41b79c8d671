"""Backbones and algorithms by name."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import optax

import idag_jax
import rice_jax
from idag_bench.settings.parsing import RunConfig
from idag_jax.backbones import MLP, ConvNet, pretrained
from idag_jax.backbones.pretrained import PUBLISHED
from idag_jax.core.config import hyper_fields
from idag_jax.core.optimizer import coupled_adam
from idag_jax.core.step import first_hyper
from idag_jax.core.tasks import Task
from rice_jax.algorithm import Transformation

BACKBONES = ("linear", "mlp", "convnet", *PUBLISHED)

_BASES: dict[str, tuple[Callable[..., idag_jax.Algorithm], str]] = {
    "erm": (idag_jax.erm, "erm"),
    "idag": (idag_jax.idag, "idag"),
    "idag-drift": (idag_jax.idag_drift, "drift"),
    "idag-features": (idag_jax.idag_features, "idag"),
    "irm": (idag_jax.irm, "irm"),
    "groupdro": (idag_jax.groupdro, "groupdro"),
    "dann": (idag_jax.dann, "dann"),
    "mtl": (idag_jax.mtl, "mtl"),
    "coral": (idag_jax.coral, "coral"),
    "vrex": (idag_jax.vrex, "vrex"),
}
"""Each factory, and the section of the settings that is its config."""
WITH_RICE = {"rice": "erm", "idag+rice": "idag"}
ALGORITHMS = (*_BASES, *WITH_RICE)
SECTIONS = {section for _, section in _BASES.values()}


def _base(algorithm: str) -> tuple[Callable[..., idag_jax.Algorithm], str]:
    return _BASES[WITH_RICE.get(algorithm, algorithm)]


def sections(algorithm: str) -> tuple[str, ...]:
    """Those of the settings that this algorithm reads."""
    return (_base(algorithm)[1], *(["rice"] if algorithm in WITH_RICE else []))


def uses_views(config: RunConfig) -> bool:
    return config.algorithm in WITH_RICE or bool(config.views)


def _view_losses(config: RunConfig, task: Task, views: Sequence[Transformation]) -> list[Any]:
    """An algorithm without RICE takes views as augmentation: RICE with no consistency term."""
    rice = config.rice
    if config.algorithm not in WITH_RICE:
        rice = dataclasses.replace(rice, consistency_weight=0.0)
    return [rice_jax.rice_loss(task=task, config=rice, views=views)] if uses_views(config) else []


def hyper_of(config: RunConfig) -> dict[str, float]:
    """The `State.hyper` that `build_algorithm` starts from."""
    losses = _view_losses(config, idag_jax.Regression(), ())
    numbers = first_hyper(getattr(config, _base(config.algorithm)[1]), losses)
    return numbers | {"learning_rate": config.learning_rate, "weight_decay": config.weight_decay}


def without_hyper(config: RunConfig) -> RunConfig:
    """Equal for runs that differ only in `hyper_of`, and so can share one program."""
    plain: dict[str, Any] = {"learning_rate": 1e-3, "weight_decay": 0.0}
    for name in sections(config.algorithm):
        section = getattr(config, name)
        plain[name] = dataclasses.replace(section, **hyper_fields(type(section)()))
    return dataclasses.replace(config, **plain)


def _optimizer(config: RunConfig) -> optax.GradientTransformation:
    drops = optax.piecewise_constant_schedule(1.0, dict.fromkeys(config.drop_steps, 0.2))
    decay = optax.cosine_decay_schedule(1.0, config.decay_steps or 1, 0.01)
    schedule = (lambda step: drops(step) * decay(step)) if config.decay_steps else drops
    return coupled_adam(config.learning_rate, config.weight_decay, schedule)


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
    config: RunConfig, task: Task, weights: Path | None = None, views: Sequence[Transformation] = ()
) -> idag_jax.Algorithm:
    """With `frozen`, the algorithm is given the backbone's features, not the inputs."""
    head = MLP(config.model.widths or (), config.model.dropout)
    factory, section = _base(config.algorithm)
    return factory(
        head if config.frozen else build_backbone(config, weights),
        task=task,
        config=getattr(config, section),
        optimizer=_optimizer(config),
        extra_losses=_view_losses(config, task, views),
    )
