"""What a run trains on: its split and its views, checked first and encoded only when needed."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

import idag_data
from idag_bench.output.console import say
from idag_bench.output.summaries import data_warnings
from idag_bench.runs.preprocessing import Frozen, Preprocessing, preprocess
from idag_bench.runs.views.choices import domains_seen, view_functions, with_chosen_views
from idag_bench.runs.views.inside import features_under
from idag_bench.runs.views.prompts import Prompts, embed_prompts
from idag_bench.runs.views.survival import (
    LEAST_WHEN_FINE_TUNING,
    failed_views,
    survival,
    without_views_named,
)
from idag_bench.settings.components import RunConfig
from idag_bench.settings.config import DataSettings
from idag_bench.settings.model import BackboneSettings, ModelSettings
from idag_bench.settings.registry import STYLES_VIEW, WITH_TEXT
from idag_bench.settings.view_names import (
    default_views,
    function_names,
    has_default_set,
    names_and_folders,
)
from idag_data import Dataset, Examples, InputError, Split
from idag_data.dataset import without_views
from idag_data.errors import listed
from idag_data.pipeline.splits import domain_roles
from idag_data.pipeline.stream import Stream
from idag_data.sources.checks import fingerprint, views_fingerprint
from idag_data.tables.novelty import Profile, fit_profile
from idag_jax.backbones.weights import find_weights
from idag_jax.training import hosts
from idag_jax.training.sharding import Layout
from rice_jax.algorithm import Transformation

_MOST_PADDED_DOMAINS = 200
_PICTURES_TO_TEST_VIEWS = 600


def _unchanged(key: Any, x: Any) -> Any:
    """The view that is left when all have failed. With it, RICE is ERM."""
    return x


def _in_one_column(domains: list[Examples], devices: int) -> Iterator[dict[str, Any]]:
    """Makes a full pass in which many small domains share batches, each row with its `domain`."""
    x, y = (
        np.concatenate([examples.x for examples in domains]),
        np.concatenate([e.y for e in domains]),
    )
    numbers = np.repeat(np.arange(len(domains)), list(map(len, domains)))
    passes = (idag_data.full_pass({"": Examples(x, labels)}, devices) for labels in (y, numbers))
    return (
        batch | {"domain": domain_batch["y"]} for batch, domain_batch in zip(*passes, strict=True)
    )


@dataclass(frozen=True)
class InputSettings:
    """The settings that decide the batches. Runs with equal ones share their data."""

    data: DataSettings
    extractor: BackboneSettings | None
    uses_views: bool
    default_views: tuple[str, ...]
    plugin_views: tuple[tuple[str, Transformation], ...]
    whole_table: bool
    """Whether a solver takes the table. Its scales are then fitted without its outliers."""

    @classmethod
    def of(cls, config: RunConfig) -> "InputSettings":
        parts, plugin_views = config.components, []
        for name, view in parts.views.items():
            keywords = vars(config.sections[view.section]) if view.fields else {}
            changed = {k: v for k, v in keywords.items() if v != getattr(view.config, k)}
            plugin_views.append((name, view.factory(**changed)))
        extractor = ModelSettings.of(config).extractor
        return cls(
            config.only(DataSettings),
            extractor,
            bool(parts.view_loss or config.views),
            default_views(config.backbone, config.frozen),
            tuple(plugin_views),
            bool(parts.solver) and not config.frozen,
        )


class RunData:
    """A run's split, views and encoding.

    Building one finds a user's mistakes, before anything slow is done or anything is written.
    """

    def __init__(self, settings: InputSettings, dataset: Dataset) -> None:
        self.settings, data = settings, settings.data
        trained, tested = domain_roles(dataset, data.test_domain, data.train_domains)
        self.dataset = with_chosen_views(data.views, dataset, trained, tested)
        split = idag_data.split(
            self.dataset,
            test_domain=tested,
            train_domains=trained,
            validation_share=data.validation_share,
            seed=data.seed,
        )
        self.dataset = replace(self.dataset, notices=(*self.dataset.notices, *split.notices))
        train = split.train if settings.uses_views else without_views(split.train)
        self.split = Split(train, without_views(split.validation), without_views(split.test))
        self.encoding = idag_data.fit_encoding(
            (examples.x for examples in train.values()), settings.whole_table, dataset.as_released
        )
        names = function_names(data.views, settings.default_views)
        self.functions = view_functions(names, dict(settings.plugin_views), self.encoding)
        self.styled = STYLES_VIEW in names_and_folders(data.views)[0]
        names += [STYLES_VIEW] * self.styled
        views = repr((names, data.views and views_fingerprint(self.dataset)))
        self.facts: dict[str, Any] = {
            "train_domains": list(train),
            "test_domain": tested,
            "views_saw": domains_seen(data.views),
            "view_survival": None,
            "data_fingerprint": fingerprint(dataset),
            "views_fingerprint": hashlib.sha256(views.encode()).hexdigest() if data.views else None,
        }
        self._encoded: EncodedData | None = None

    @functools.cached_property
    def warnings(self) -> list[str]:
        """The `warnings` of `result.json`. Testing the views may add to them."""
        warnings, split = data_warnings(self.dataset, self.split), self.split
        alone = [
            n for n, rows in split.train.items() if len(rows) == 1 and n not in split.validation
        ]
        if alone and self.settings.data.validation_share:
            warnings.append(
                f"A domain of one example trains, and is not validated: {listed(alone)}."
            )
        return list(dict.fromkeys(warnings))

    def check_views(self, algorithm: str) -> None:
        stored = any(examples.views for examples in self.split.train.values())
        if self.settings.uses_views and not (self.functions or stored or self.styled):
            raise InputError(
                f"{algorithm} needs views, and these training domains have none that do "
                "not come from the test domain. Give --views a name, a folder or a function."
            )

    @functools.cached_property
    def prompts(self) -> Prompts | None:
        """The embedded class names in each style, if the frozen backbone has a text encoder."""
        extractor, classes = self.settings.extractor, self.dataset.classes
        if not (extractor and extractor.name in WITH_TEXT and classes):
            return None
        return embed_prompts(find_weights(extractor.source), classes, self.settings.data.styles)

    def encoded(self, frozen: Frozen | None) -> "EncodedData":
        """Returns the encoded split. With `frozen`, it computes features and tests the views."""
        if not self._encoded:
            data, classes = self.settings.data, self.dataset.classes
            fitted, split = preprocess(
                data,
                classes,
                self.split,
                self.encoding,
                frozen,
                self.functions,
                self.settings.whole_table,
            )
            if self.styled and self.prompts:
                split.train.update(
                    {n: self.prompts.styled(e, data.seed) for n, e in split.train.items()}
                )
            if frozen and data.test_views:
                self._test_views(split.train)
            self._encoded = EncodedData(self.settings, fitted, split)
        return self._encoded

    def _test_views(self, train: dict[str, Examples]) -> None:
        """Drops, with a warning, each view from which the label can no longer be read."""
        shares = self.facts["view_survival"] = survival(train, bool(self.dataset.classes))
        train.update(
            {
                name: without_views_named(examples, failed_views(shares))
                for name, examples in train.items()
            }
        )
        self._warn_of_failed(failed_views(shares))

    def usable_functions(self, judge: Frozen | None, stored: Any) -> tuple[Transformation, ...]:
        """Returns the view functions, without those of the default set that destroy the label.

        The `judge` is a pretrained backbone at its start. A resumed run has the `stored` results.
        """
        data, shares = self.settings.data, stored
        if judge and data.test_views and has_default_set(data.views):
            train, rng = self.encoded(None).split.train, np.random.default_rng(0)
            most = -(-_PICTURES_TO_TEST_VIEWS // len(train))
            sample = {n: e.take(np.sort(rng.permutation(len(e))[:most])) for n, e in train.items()}
            tested: Any = {name: self.functions[name] for name in self.settings.default_views}
            features = features_under(tested, judge, sample.values(), self.encoding.shape)
            shares = survival({"": features}, bool(self.dataset.classes))
        self.facts["view_survival"] = shares
        self._warn_of_failed(failed := failed_views(shares or {}, LEAST_WHEN_FINE_TUNING))
        kept = tuple(view for name, view in self.functions.items() if name not in failed)
        return kept or (_unchanged,) * bool(failed)

    def _warn_of_failed(self, names: list[str]) -> None:
        for name in names:
            kept = f"{max(self.facts['view_survival'][name], 0):.0%}"
            why = f"view {name} is not used, as only {kept} of the label survives it."
            if f"The {why}" not in self.warnings:
                say(f"Warning: the {why}")
                self.warnings.append(f"The {why}")


class EncodedData:
    """The split as the model sees it, and this process's share of its training part."""

    def __init__(self, settings: InputSettings, fitted: Preprocessing, split: Split) -> None:
        self._settings, self.preprocessing, self.split = settings, fitted, split
        self._train = {
            name: fitted.for_training(examples) for name, examples in split.train.items()
        }

    @functools.cached_property
    def batches(self) -> Stream:
        return idag_data.training_batches(
            self._train,
            self._settings.data.batch_size,
            seed=self._settings.data.seed,
            views=self._settings.uses_views,
            augmented=self._settings.data.augment,
            share=(jax.process_index(), jax.process_count()),
            as_bytes=True,
            crop=self._settings.data.crop,
        )

    def full_pass(self, views: bool = False) -> Any:
        """Yields this process's share of the training examples, each once."""
        local = {
            name: examples.take(hosts.local_rows(len(examples)))
            for name, examples in self._train.items()
        }
        devices = len(Layout().local_devices)
        if not self._settings.whole_table:
            return idag_data.full_pass(local, devices, views)
        if len(local) > _MOST_PADDED_DOMAINS:
            return _in_one_column(list(local.values()), devices)
        return (  # One domain after another: side by side, each would be padded to the largest.
            batch | {"domain": np.full(batch["mask"].shape, number)}
            for number, name in enumerate(local)
            for batch in idag_data.full_pass({name: local[name]}, devices)
        )

    @functools.cached_property
    def profile(self) -> Profile | None:
        is_table = self.preprocessing.encoding.columns
        return fit_profile(examples.x for examples in self._train.values()) if is_table else None
