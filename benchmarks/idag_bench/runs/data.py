"""What a run trains on: its split and its views, checked first and prepared only when needed."""

import dataclasses
import functools
import hashlib
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

import idag_data
from idag_bench.settings.model import build_algorithm, build_backbone, uses_views
from idag_bench.settings.parsing import RunConfig
from idag_bench.output.console import say
from idag_bench.runs.preprocessing import Preprocessing, prepare
from idag_bench.views.choices import domains_seen, function_names, functions, with_chosen_views
from idag_data import Dataset, InputError, Split
from idag_data.checks import fingerprint, views_fingerprint
from idag_data.dataset import without_views
from idag_data.options import Options
from idag_data.pipeline import Stream
from idag_data.splits import roles
from idag_jax import Regression
from idag_jax.backbones.pretrained import PUBLISHED
from idag_jax.backbones.weights import find_weights
from idag_jax.training import hosts

_MOST_BATCH_BYTES = 2**33
_DECIDING = (
    *(field.name for field in dataclasses.fields(Options)),
    *("data", "backbone", "frozen", "augment", "views", "view_share", "class_weights"),
    *("test_domain", "train_domains", "validation_share", "batch_size"),
)


def material_key(config: RunConfig) -> tuple[Any, ...]:
    """Equal for runs that train on the same batches."""
    model = (config.model.weights, config.model.dtype)
    return (*(getattr(config, name) for name in _DECIDING), *model, uses_views(config))


class Material:
    """Making one finds a user's mistakes, before anything slow is done or anything is written."""

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        trained, tested = roles(dataset, config.test_domain, config.train_domains)
        self._config = config
        self.dataset = with_chosen_views(config.views, dataset, trained, tested)
        split = idag_data.split(
            self.dataset,
            test_domain=tested,
            train_domains=trained,
            validation_share=config.validation_share,
            seed=config.seed,
        )
        if config.swad and not split.validation:
            raise InputError("--swad needs validation examples: raise validation_share.")
        train = split.train if uses_views(config) else without_views(split.train)
        self.split = Split(train, without_views(split.validation), without_views(split.test))
        self.encoding = idag_data.fit_encoding(examples.x for examples in train.values())
        self.functions = functions(config.views, self.encoding)
        if uses_views(config) and not (self.functions or any(e.views for e in train.values())):
            raise InputError(
                f"{config.algorithm} needs views, and these training domains have none that do "
                "not come from the test domain. Give --views a name, a folder or a function."
            )
        self.facts: dict[str, Any] = {
            "train_domains": trained,
            "test_domain": tested,
            "views_saw": domains_seen(config.views),
            "data_fingerprint": fingerprint(dataset),
            "views_fingerprint": self._views_digest() if config.views else None,
        }

    def _views_digest(self) -> str:
        views = repr((function_names(self._config.views), views_fingerprint(self.dataset)))
        return hashlib.sha256(views.encode()).hexdigest()

    def check_model(self, config: RunConfig) -> None:
        if config.batch_size % (devices := jax.device_count()):
            raise InputError(f"batch_size must be a multiple of {devices}, the number of devices.")
        rows = config.batch_size * len(self.split.train) // jax.process_count()
        if not config.frozen and 4 * rows * math.prod(self.encoding.shape) > _MOST_BATCH_BYTES:
            raise InputError(
                f"A batch_size of {config.batch_size:,} from each of {len(self.split.train):,} "
                f"domains takes over {_MOST_BATCH_BYTES >> 30} GiB, the limit. Lower batch_size."
            )
        x, key = jax.ShapeDtypeStruct((1, *self.encoding.shape), np.float32), jax.random.key(0)
        try:
            if config.frozen:
                x, _ = jax.eval_shape(build_backbone(config, None).init_with_output, key, x)
            batch = {"x": jax.ShapeDtypeStruct((1, *x.shape), np.float32)}
            jax.eval_shape(build_algorithm(config, Regression()).init, key, batch)
        except ValueError as error:
            raise InputError(f"{config.backbone} does not fit this data: {error}") from error

    def prepared(self, weights: Path | None) -> "Prepared":
        classes = self.dataset.classes
        arguments = (self._config, classes, self.split, self.encoding, weights, self.functions)
        return Prepared(self._config, *prepare(*arguments))


class Prepared:
    """The encoded split, and this process's share of its training part."""

    def __init__(self, config: RunConfig, preparation: Preprocessing, split: Split) -> None:
        self._config, self.preparation, self.split = config, preparation, split
        self._train = {name: preparation.for_training(each) for name, each in split.train.items()}

    @functools.cached_property
    def batches(self) -> Stream:
        return idag_data.training_batches(
            self._train,
            self._config.batch_size,
            seed=self._config.seed,
            views=uses_views(self._config),
            augmented=self._config.augment,
            share=(jax.process_index(), jax.process_count()),
        )

    def full_pass(self) -> Any:
        own = {name: each.take(hosts.own_rows(len(each))) for name, each in self._train.items()}
        return idag_data.full_pass(own, jax.local_device_count())


def published_weights(config: RunConfig) -> Path | None:
    """The file that the backbone starts from."""
    if config.backbone not in PUBLISHED or config.model.weights == "none":
        return None
    source = config.model.weights
    source = PUBLISHED[config.backbone].repository if source == "default" else source
    say(f"Getting the weights {source}")
    if not config.frozen and jax.default_backend() == "cpu":
        say("Fine-tuning on a CPU takes seconds a step. With --frozen the whole run takes minutes.")
    return find_weights(source)
