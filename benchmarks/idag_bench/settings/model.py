"""From a run's settings to its backbone and its algorithm."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
import optax

from idag_bench.settings.components import BUILT_IN_BACKBONE, ModelConfig, RunConfig, is_function
from idag_bench.settings.config import MemorySettings, OptimizerSettings
from idag_bench.settings.optimizers import is_built, takes_weight_decay
from idag_bench.settings.parsing import PythonObject
from idag_bench.settings.registry import PRETRAINED
from idag_jax import Algorithm, Regression, Solver, SolverSpec
from idag_jax.backbones import MLP, ConvNet, in_micro_batches, pretrained
from idag_jax.backbones.configs import with_tuples
from idag_jax.backbones.pretrained import default_weights
from idag_jax.core.config import hyper_fields
from idag_jax.core.contract import Predictor
from idag_jax.core.model import Featurizer
from idag_jax.core.optimizer import coupled_adam
from idag_jax.core.spec import Component, ModelSpec
from idag_jax.core.step import first_hyper
from idag_jax.core.tasks import Task
from idag_jax.training.head_first import with_head_first
from rice_jax.algorithm import Transformation


class _OwnEncoder(nn.Module):
    """Gives a user's module or function the call of a published network, outside training."""

    get: Callable[[], Any]

    @nn.compact
    def __call__(self, x: Any) -> Any:
        own = self.get()
        return Featurizer((lambda x: own(x)) if is_function(own) else own, name="own")(x, False)


@dataclass(frozen=True)
class BackboneSettings:
    """A backbone by name, or a plug-in, with the `model` section."""

    name: str
    component: Component
    config: Any
    image_size: int
    size: tuple[tuple[str, Any], ...] = ()
    """The network's dimensions, where its weights are not of the usual size."""
    is_own_encoder: bool = False
    """Whether it is a plug-in that only gives features."""

    @property
    def weights(self) -> str | None:
        """The weights to start from, as the user gave them, or None for random ones."""
        is_given = self.name in PRETRAINED and self.config.weights != "none"
        return self.config.weights if is_given else None

    @property
    def source(self) -> str:
        """The file or the hub's repository of its weights."""
        return default_weights(self.name) if self.weights == "default" else str(self.weights)

    def as_extractor(self) -> "BackboneSettings":
        """Returns the settings of this pretrained backbone when it only gives features."""
        config = ModelConfig(weights=self.config.weights, dtype=self.config.dtype)
        return replace(self, config=config)

    def build(self, weights: Path | None, strict: bool = True, remat: bool = False) -> Any:
        if self.component is not BUILT_IN_BACKBONE:
            own = self.component.factory(**vars(self.config))
            return _OwnEncoder(lambda: own) if self.is_own_encoder else own
        model = self.config
        dtype = None if model.dtype == "float32" else model.dtype
        if self.name in PRETRAINED:
            return pretrained(
                self.name,
                weights=weights,
                image_size=self.image_size,
                dropout=model.dropout,
                freeze_statistics=model.freeze_statistics,
                dtype=dtype,
                strict=strict,
                size=dict(self.size),
                remat=remat,
                train_blocks=model.train_blocks,
                lora_rank=model.lora_rank,
            )
        if self.name == "convnet":
            widths = model.widths or ConvNet.widths
            return ConvNet(widths, model.instance_norm, model.dropout, dtype)
        widths = () if self.name == "linear" else model.widths or MLP.widths
        return MLP(widths, model.dropout, dtype)


@dataclass(frozen=True)
class ModelSettings:
    """The settings that decide the training step. Runs with equal ones share its program."""

    spec: ModelSpec
    config: Any
    view_loss: Component | None
    view_config: Any
    optimizer: OptimizerSettings
    backbone: BackboneSettings
    """What trains: with `frozen`, only the layers that follow the features."""
    extractor: BackboneSettings | None
    """With `frozen`, the backbone whose features are the inputs."""
    memory: MemorySettings = dataclasses.field(default_factory=MemorySettings)

    @classmethod
    def of(cls, config: RunConfig) -> "ModelSettings":
        parts, model = config.components, config.sections["model"]
        backbone = BackboneSettings(config.backbone, parts.backbone, model, config.image_size)
        extractor = None
        if config.frozen and "backbone" in parts.plugins:
            extractor = replace(backbone, is_own_encoder=True)
            backbone = BackboneSettings(
                "linear", BUILT_IN_BACKBONE, ModelConfig(), config.image_size
            )
        elif config.frozen:
            extractor = backbone.as_extractor()
            head = ModelConfig(widths=model.widths, dropout=model.dropout)
            backbone = replace(backbone, name="mlp" if model.widths else "linear", config=head)
        return cls(
            parts.algorithm,
            config.sections[parts.algorithm.section],
            parts.view_loss,
            parts.view_loss and config.sections[parts.view_loss.section],
            config.only(OptimizerSettings),
            backbone,
            extractor,
            config.only(MemorySettings),
        )

    def sized(self, size: Mapping[str, Any]) -> "ModelSettings":
        """Gives the pretrained backbone the size of its weights."""
        name = "extractor" if self.extractor else "backbone"
        return replace(
            self, **{name: replace(getattr(self, name), size=tuple(with_tuples(size).items()))}
        )

    def _losses(self, task: Task, views: Sequence[Transformation]) -> list[Any]:
        loss = self.view_loss
        return [loss.factory(task=task, config=self.view_config, views=views)] if loss else []

    def hyper(self) -> dict[str, float]:
        """Returns the numeric settings that go into `State.hyper`."""
        if not self.spec.batchable:
            return {}
        numbers, given = first_hyper(self.config, self._losses(Regression(), ())), self.optimizer
        if isinstance(given.optimizer, PythonObject) and is_built(given.optimizer.value):
            return numbers
        return numbers | hyper_fields(given)

    def without_hyper(self) -> "ModelSettings":
        """Resets those numbers, so that runs that differ only in them get equal settings."""

        def plain(config: Any) -> Any:
            return config and dataclasses.replace(config, **hyper_fields(type(config)()))

        names = ("config", "view_config", "optimizer") if self.spec.batchable else ()
        return replace(self, **{name: plain(getattr(self, name)) for name in names})

    def build_predictor(self, task: Task, origins: Sequence[str]) -> Predictor:
        """Builds a model of either kind, to predict from a stored state or to find its shapes."""
        is_solver = isinstance(self.spec, SolverSpec)
        return self.build_solver(task, None, origins) if is_solver else self.build(task)

    def build_solver(self, task: Task, class_embeddings: Any, origins: Sequence[str]) -> Solver:
        """Builds the solver. `origins` names the column behind each feature of a table."""
        table = {"columns": np.unique(origins, return_inverse=True)[1]} if origins else {}
        return self.spec.factory(
            task=task, config=self.config, class_embeddings=class_embeddings, **table
        )

    def build(
        self, task: Task, weights: Path | None = None, views: Sequence[Transformation] = ()
    ) -> Algorithm:
        """Builds the algorithm, with its backbone, its optimiser and any loss on views."""
        backbone = self.backbone.build(weights, remat=self.memory.remat)
        parts = self.memory.micro_batches
        algorithm = self.spec.factory(
            backbone if parts == 1 else in_micro_batches(backbone, parts),
            task=task,
            config=self.config,
            optimizer=_optimizer(self.optimizer),
            extra_losses=self._losses(task, views),
        )
        return with_head_first(algorithm, self.optimizer.head_first)


def _optimizer(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Builds the optimiser with its schedule.

    A run that is opened to predict has only the name of a user's optimiser, and gets Adam.
    """
    drops = optax.piecewise_constant_schedule(1.0, dict.fromkeys(settings.drop_steps, 0.2))
    decay = optax.cosine_decay_schedule(1.0, settings.decay_steps or 1, 0.01)
    schedule = (lambda step: drops(step) * decay(step)) if settings.decay_steps else drops
    if not isinstance(settings.optimizer, PythonObject):
        return coupled_adam(
            settings.learning_rate,
            settings.weight_decay,
            schedule,
            settings.betas,
            settings.decay_biases,
        )
    if is_built(custom := settings.optimizer.value):
        return custom

    def build(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
        keywords = {"weight_decay": weight_decay} if takes_weight_decay(custom) else {}
        return optax.chain(custom(learning_rate, **keywords), optax.scale_by_schedule(schedule))

    return optax.inject_hyperparams(build)(settings.learning_rate, settings.weight_decay)
