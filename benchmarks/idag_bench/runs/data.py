"""What a run trains on: its split and its views, checked first and encoded only when needed."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

import idag_data
from idag_bench.runs.preprocessing import Preprocessing, preprocess
from idag_bench.settings.config import DataSettings, RunConfig
from idag_bench.settings.model import BackboneSettings, ModelSettings
from idag_bench.views.choices import domains_seen, functions, with_chosen_views
from idag_bench.views.names import function_names
from idag_data import Dataset, InputError, Split
from idag_data.checks import fingerprint, views_fingerprint
from idag_data.dataset import without_views
from idag_data.pipeline import Stream
from idag_data.splits import roles
from idag_jax.training import hosts
from rice_jax.algorithm import Transformation


@dataclass(frozen=True)
class InputSettings:
    """All that decides the batches. Runs with equal ones share their data."""

    data: DataSettings
    extractor: BackboneSettings | None
    uses_views: bool
    plugin_views: tuple[tuple[str, Transformation], ...]

    @classmethod
    def of(cls, config: RunConfig) -> "InputSettings":
        parts, own = config.components, []
        for name, view in parts.views.items():
            keywords = vars(config.sections[view.section]) if view.fields else {}
            changed = {k: v for k, v in keywords.items() if v != getattr(view.config, k)}
            own.append((name, view.factory(**changed)))
        extractor = ModelSettings.of(config).extractor
        return cls(config.only(DataSettings), extractor, bool(parts.view_loss), tuple(own))


class RunData:
    """Making one finds a user's mistakes, before anything slow is done or anything is written."""

    def __init__(self, settings: InputSettings, dataset: Dataset) -> None:
        self.settings, data = settings, settings.data
        trained, tested = roles(dataset, data.test_domain, data.train_domains)
        self.dataset = with_chosen_views(data.views, dataset, trained, tested)
        split = idag_data.split(
            self.dataset,
            test_domain=tested,
            train_domains=trained,
            validation_share=data.validation_share,
            seed=data.seed,
        )
        train = split.train if settings.uses_views else without_views(split.train)
        self.split = Split(train, without_views(split.validation), without_views(split.test))
        self.encoding = idag_data.fit_encoding(examples.x for examples in train.values())
        self.functions = functions(data.views, dict(settings.plugin_views), self.encoding)
        views = repr((function_names(data.views), data.views and views_fingerprint(self.dataset)))
        self.facts: dict[str, Any] = {
            "train_domains": trained,
            "test_domain": tested,
            "views_saw": domains_seen(data.views),
            "data_fingerprint": fingerprint(dataset),
            "views_fingerprint": hashlib.sha256(views.encode()).hexdigest() if data.views else None,
        }
        self._encoded: EncodedData | None = None

    def check_views(self, algorithm: str) -> None:
        stored = any(examples.views for examples in self.split.train.values())
        if self.settings.uses_views and not (self.functions or stored):
            raise InputError(
                f"{algorithm} needs views, and these training domains have none that do "
                "not come from the test domain. Give --views a name, a folder or a function."
            )

    def encoded(self, weights: Path | None) -> "EncodedData":
        """With a frozen backbone, the first call computes its features from these `weights`."""
        if not self._encoded:
            extractor = self.settings.extractor
            frozen = (extractor, weights) if extractor and weights else None
            arguments = self.dataset.classes, self.split, self.encoding, frozen, self.functions
            self._encoded = EncodedData(self.settings, *preprocess(self.settings.data, *arguments))
        return self._encoded


class EncodedData:
    """The split as the model sees it, and this process's share of its training part."""

    def __init__(self, settings: InputSettings, fitted: Preprocessing, split: Split) -> None:
        self._settings, self.preprocessing, self.split = settings, fitted, split
        self._train = {name: fitted.for_training(each) for name, each in split.train.items()}

    @functools.cached_property
    def batches(self) -> Stream:
        return idag_data.training_batches(
            self._train,
            self._settings.data.batch_size,
            seed=self._settings.data.seed,
            views=self._settings.uses_views,
            augmented=self._settings.data.augment,
            share=(jax.process_index(), jax.process_count()),
        )

    def full_pass(self) -> Any:
        own = {name: each.take(hosts.own_rows(len(each))) for name, each in self._train.items()}
        return idag_data.full_pass(own, jax.local_device_count())
