"""A run's config, and its parts that have settings of their own, each under its section."""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn

from idag_bench.settings import plugins
from idag_bench.settings.config import OptimizerSettings, RunSettings
from idag_bench.settings.optimizers import unread_settings
from idag_bench.settings.parsing import Settings, build_config, checked, setting_types
from idag_bench.settings.plugins import Plugin
from idag_bench.settings.registry import ALGORITHMS, BACKBONES
from idag_bench.settings.view_names import plugin_views
from idag_data.errors import InputError, fold, listed
from idag_jax import AlgorithmSpec, SolverSpec, SwadConfig
from idag_jax.core.config import check_fields
from idag_jax.core.spec import Component, ModelSpec
from rice_jax.specs import AUGMENTATION


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The settings of the built-in backbones.

    Attributes:
        weights: A Hugging Face repository, a `.safetensors` file, "default" or "none".
        widths: The hidden layers' widths. By default 390, 390 for `mlp`, and 16, 32, 48, 64 for
            `convnet`. With `frozen`, layers after the features, of which there are none by default.
        dropout: The dropout rate.
        instance_norm: Whether `convnet` has instance norm after its first convolution.
        freeze_statistics: Whether a ResNet's batch statistics stay fixed.
        train_blocks: If above 0, only this many of a pretrained backbone's last blocks train.
        lora_rank: If above 0, a transformer trains only LoRA's adapters, of this rank.
        dtype: The precision in which the backbone computes.
    """

    weights: str = "default"
    widths: tuple[int, ...] | None = None
    dropout: float = 0.0
    instance_norm: bool = True
    freeze_statistics: bool = True
    train_blocks: int = 0
    lora_rank: int = 0
    dtype: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        check_fields(self)
        if self.dropout >= 1:
            raise ValueError("dropout must be below 1.")
        if min(self.widths or [1]) < 1:
            raise ValueError("widths must be at least 1.")


BUILT_IN_BACKBONE = Component(name="model", factory=ModelConfig, config=ModelConfig)
_SWAD = Component(name="swad", factory=SwadConfig, config=SwadConfig, section="valley")
_FOR_TRAINING = (
    *setting_types(OptimizerSettings),
    *("swad", "average_from", "model.widths", "model.dropout"),
)
"""The settings that a solver does not read."""
_PLAIN = (bool, int, float, str)


def _keywords(function: Any) -> type:
    """Makes a config class of a function's arguments whose default is a number, text or tuple."""
    fields = []
    for name, parameter in inspect.signature(function).parameters.items():
        kind: Any = float if parameter.annotation in (float, "float") else type(parameter.default)
        if kind is tuple and parameter.default and type(parameter.default[0]) in _PLAIN:
            kind = tuple[type(parameter.default[0]), ...]  # type: ignore[misc]
        elif kind not in _PLAIN or not isinstance(parameter.default, _PLAIN):
            continue
        fields.append((name, kind, dataclasses.field(default=parameter.default)))
    return dataclasses.make_dataclass("Config", fields, frozen=True)


def is_function(value: Any) -> bool:
    """Tells a function, which only a frozen backbone may be, from a module or a class."""
    inner = inspect.unwrap(value.func if isinstance(value, functools.partial) else value)
    return inspect.isroutine(inner)


@functools.cache  # The same component each time, so that runs share their compiled programs.
def _component(plugin: Plugin, kind: str) -> Any:
    """Checks a plug-in's type, and returns its spec or its `Component`.

    A backbone's or a view's factory takes its keywords, and returns the module or the function.
    """
    from flax import nnx

    value, modules = plugin.value, (nn.Module, nnx.Module)
    is_class = isinstance(value, type) and issubclass(value, modules)
    wanted, fits = {
        "algorithm": ("an idag_jax.AlgorithmSpec", isinstance(value, ModelSpec)),
        "backbone": ("a Flax module", is_class or isinstance(value, modules) or is_function(value)),
        "view": ("a function (key, x)", callable(value)),
    }[kind]
    if not fits:
        raise InputError(f"The {kind} {plugin.name} must be {wanted}, not {type(value).__name__}.")
    if kind == "algorithm":
        return value

    def factory(**keywords: Any) -> Any:
        if is_class and issubclass(value, nn.Module):
            return value(**keywords)
        return functools.partial(value, **keywords) if keywords else value

    with plugins.user_errors(f"The {kind} {plugin.name} cannot be used"):
        return Component(
            name=plugin.name,
            factory=functools.cache(factory),
            config=_keywords(
                value.__init__ if is_class else value if kind == "view" else lambda: 0
            ),
            section="model" if kind == "backbone" else "",
            search=getattr(value, "search", {}),
        )


@dataclass(frozen=True)
class Components:
    """A run's algorithm, backbone and view functions, and where any plug-ins came from."""

    algorithm: AlgorithmSpec | SolverSpec
    backbone: Component
    view_loss: Component | None
    views: Mapping[str, Component]
    """The plug-in functions, by the names that `views` gives them."""
    plugins: Mapping[str, Plugin]
    """By role: "algorithm", "backbone" or "view NAME"."""
    unread: tuple[str, ...] = ()
    """The settings that a user's own optimiser does not read."""

    def __post_init__(self) -> None:
        taken = [*setting_types(RunSettings), *(part.section for part in self.all)]
        if clashes := [part.name for part in self.all if taken.count(part.section) > 1]:
            raise InputError(f"A plug-in shares its name with the settings of {listed(clashes)}.")

    @property
    def solver(self) -> SolverSpec | None:
        """The method, if it is solved and not trained."""
        return self.algorithm if isinstance(self.algorithm, SolverSpec) else None

    @property
    def all(self) -> list[Component]:
        views = [view for view in self.views.values() if view.fields]
        return [self.backbone, self.algorithm, *filter(None, [self.view_loss]), *views, _SWAD]

    @functools.cached_property
    def kinds(self) -> dict[str, Any]:
        """Every key that this run reads, with its type."""
        kinds = setting_types(RunSettings) | {
            f"{part.section}.{key}": kind
            for part in self.all
            for key, kind in setting_types(part.config).items()
            if key in part.fields
        }
        unread = _FOR_TRAINING if self.solver else self.unread
        return {key: kind for key, kind in kinds.items() if key not in unread}

    def reads(self, key: str) -> bool:
        return fold(key.replace("-", "_")) in map(fold, self.kinds)

    def checked(self, settings: Settings) -> Settings:
        """Converts the settings to their types, and refuses a key that this run does not read."""
        by_section = {part.section: part for part in self.all}
        for key in (key for key in settings if not self.reads(key)):
            section, _, name = key.partition(".")
            is_for_training = self.solver and key in _FOR_TRAINING
            if key in self.unread and not is_for_training:
                raise InputError(
                    f"This optimizer does not read {key}. Set it in the optimiser, or give a "
                    "function that takes learning_rate and weight_decay, as optimizer=optax.adamw."
                )
            if is_for_training or (
                name and (section not in by_section or name in by_section[section].unread)
            ):
                sections = listed(f"{part}.*" for part in by_section)
                raise InputError(
                    f"{self.algorithm.name} does not read {key}. This run has {sections}."
                )
        return checked(settings, self.kinds)

    def configured(self, settings: Settings) -> "RunConfig":
        """Builds the run's config from these settings, and ignores any that it does not read."""
        settings = checked({k: v for k, v in settings.items() if k in self.kinds}, self.kinds)
        sections = {c.section: build_config(settings, c.config, f"{c.section}.") for c in self.all}
        run = build_config({k: v for k, v in settings.items() if "." not in k}, RunSettings)
        return RunConfig(**vars(run), components=self, sections=sections)


@dataclass(frozen=True, kw_only=True)
class RunConfig(RunSettings):
    """Everything that decides a run. Each section is an attribute too: `config.model.widths`."""

    components: Components = dataclasses.field(repr=False)
    sections: dict[str, Any]
    """By section, the config of each of the components."""

    def __getattr__(self, name: str) -> Any:
        if name not in (sections := vars(self).get("sections", {})):
            raise AttributeError(name)
        return sections[name]

    def tables(self) -> Settings:
        """Returns the settings as `config.json` stores them."""
        tables = {name: getattr(self, name) for name in setting_types(RunSettings)}
        for part in self.components.all:
            config = self.sections[part.section]
            tables[part.section] = {name: getattr(config, name) for name in part.fields}
        return tables


def components_of(
    settings: Settings, load: Callable[[str, str], Plugin] = plugins.load, views: bool = True
) -> Components:
    """Imports the algorithm and any plug-ins. A model that only predicts needs no `views`."""
    loaded = {}

    def load_component(role: str, reference: str) -> Any:
        kind = role.partition(" ")[0]
        loaded[role] = load(reference, kind)
        return _component(loaded[role], kind)

    name, backbone = settings["algorithm"], settings.get("backbone", BACKBONES[0])
    is_built_in = name in ALGORITHMS
    spec = (
        pkgutil.resolve_name(ALGORITHMS[name]) if is_built_in else load_component("algorithm", name)
    )
    chosen = plugin_views(settings.get("views", ())) if views else ()
    augments = settings.get("views") and isinstance(spec, AlgorithmSpec)
    return Components(
        spec,
        BUILT_IN_BACKBONE if backbone in BACKBONES else load_component("backbone", backbone),
        spec.view_loss or (AUGMENTATION if augments else None),
        {view: load_component(f"view {view.rpartition(':')[2]}", view) for view in chosen},
        loaded,
        unread_settings(settings.get("optimizer")),
    )
