"""`tfds:NAME`: any classification set of TensorFlow Datasets."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from idag_data.dataset import Dataset, Part
from idag_data.errors import InputError, choose, listed
from idag_data.options import Options
from idag_data.sources.folders import Entry, image_dataset
from idag_data.sources.split_folders import part_in
from idag_data.sources.tfds import declared_configs, image_ranges, library, prepared
from idag_data.sources.tfds_configs import PICTURES_COMPARED, check_names, check_pictures
from idag_data.tables.formats import KnownColumns
from idag_data.tables.labels import build_dataset
from idag_data.tables.source import table_dataset

_ADVICE = "If you have it already, pass its TensorFlow Datasets folder as --data-dir."
_MAX_VALUES_IN_MEMORY = 64 * 64 * 3
_BY_CONFIG = "config"


def _leaves(features: Any, prefix: str = "") -> dict[str, Any]:
    """Flattens nested features, or a batch of them, to names such as `attributes/smiling`."""
    if not isinstance(features, Mapping | library().features.FeaturesDict):
        return {prefix.rstrip("/"): features}
    return {
        k: v for name, sub in features.items() for k, v in _leaves(sub, f"{prefix}{name}/").items()
    }


def _configs(name: str, folder: Path | None) -> list[str]:
    """Lists all the set's configs, including those whose download has not finished."""
    root = (folder or Path(library().core.constants.DATA_DIR)) / name
    started = {path.name for path in root.glob("[!.]*") if path.is_dir()}
    started = {config for config in started if not re.search(r"^\d+\.\d+\.\d+$|incomplete", config)}
    if not started and any(root.glob("*/dataset_info.json")):
        return []
    return sorted(started | declared_configs(name))


def _configs_are_implied_domains(options: Options) -> bool:
    return options.domain is None and not options.as_released


def _builders(name: str, options: Options) -> list[Any]:
    """Returns the set's builder or, when its configs are the domains, one for each config."""
    if not (match := re.fullmatch(r"(\w+)(/[\w.=,-]+)?(:[\d.*]+)?", name)):
        raise InputError(f"{name!r} is not NAME, NAME/CONFIG or NAME:VERSION.")
    base, config, version = match.groups("")
    folder = options.data_path
    configs = _configs(base, folder) if not config and options.domain in (None, _BY_CONFIG) else []
    if _configs_are_implied_domains(options):
        check_names(base, configs)
    advice = f"{_ADVICE} Every config is a domain; tfds:{base}/CONFIG takes one alone."
    builders = [prepared(f"{base}/{key}{version}", folder, advice) for key in configs]
    return builders or [prepared(name, folder, _ADVICE)]


def _cells(feature: Any, values: Any) -> list[Any]:
    if isinstance(feature, library().features.ClassLabel):
        return [feature.int2str(int(value)) if value >= 0 else "" for value in values]
    return [
        value.decode(errors="replace") if isinstance(value, bytes) else value for value in values
    ]


def _batches(builder: Any, names: list[str]) -> Any:
    features = _leaves(builder.info.features).items()
    images = [name for name, feature in features if isinstance(feature, library().features.Image)]
    unwanted = [name for name in images if name not in names and "/" not in name]
    decoders = dict.fromkeys(unwanted, library().decode.SkipDecoding())
    for split in sorted(builder.info.splits):
        examples = builder.as_dataset(split=split, decoders=decoders)
        wanted = examples.map(lambda example: {name: _leaves(example)[name] for name in names})
        yield from wanted.batch(256).as_numpy_iterator()


def _frame(builder: Any, names: list[str]) -> pd.DataFrame:
    """Reads the named features as columns. A vector makes several."""
    features, parts = _leaves(builder.info.features), []
    for batch in _batches(builder, names):
        columns = {}
        for name, values in batch.items():
            for index, column in enumerate(values.reshape(len(values), -1).T):
                columns[f"{name}{index}" if values.ndim > 1 else name] = _cells(
                    features[name], column
                )
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts).assign(**{_BY_CONFIG: getattr(builder.builder_config, "name", "all")})


def _first_pictures(builder: Any, feature: str) -> list[Any]:
    splits = (builder.as_dataset(split=name) for name in sorted(builder.info.splits))
    examples = itertools.chain.from_iterable(item.as_numpy_iterator() for item in splits)
    return [_leaves(item)[feature] for item in itertools.islice(examples, PICTURES_COMPARED)]


def _parts(builders: list[Any], options: Options) -> Any:
    """Returns each example's `Part`, or None unless the set has a training split and another."""
    splits = [split for builder in builders for split in sorted(builder.info.splits.items())]
    parts = np.array([part_in(name) or Part.TRAIN for name, _ in splits], np.int8)
    if options.as_released or parts.all() or not parts.any():
        return None
    return np.repeat(parts, [split.num_examples for _, split in splits])


def load_tfds(name: str, options: Options, known: KnownColumns | None) -> Dataset:
    """Loads a set whose domains are the feature that `options.domain` names, or its configs."""
    builders, types = _builders(name, options), library().features
    info = builders[0].info
    features = _leaves(info.features)
    supervised = [key for key in info.supervised_keys or () if isinstance(key, str)]
    labels = [key for key, feature in features.items() if isinstance(feature, types.ClassLabel)]
    guesses = supervised[1:] or [key for key in labels if key == "label"]
    guesses = guesses or [key for key in labels if key != options.domain]
    if not options.label and len(guesses) != 1:
        raise InputError(f"Name the feature to predict with --label. Features: {listed(features)}.")
    label = choose(options.label or guesses[0], features, "feature")
    domain = choose(options.domain or _BY_CONFIG, [*features, _BY_CONFIG], "feature")
    named = [key for key in (label, domain) if key in features]
    if nested := [key for key in named if features[key].shape]:
        raise InputError(f"Feature {nested[0]!r} must have one value for each example.")

    images = [key for key, feature in features.items() if isinstance(feature, types.Image)]
    parts = _parts(builders, options)
    if not images:
        fixed = [key for key, feature in features.items() if None not in feature.shape]
        frame = pd.concat([_frame(b, fixed) for b in builders], ignore_index=True)
        frame = frame if domain == _BY_CONFIG else frame.drop(columns=_BY_CONFIG)
        options = dataclasses.replace(options, label=label, domain=domain)
        if parts is not None and "split" not in frame:
            frame["split"] = np.array(["train", "val", "test", "id_val"])[parts]
        return table_dataset(frame, f"tfds:{name}", options, known)

    image = next(key for key in (*supervised[:1], "image", *images) if key in images)
    if len(builders) > 1 and _configs_are_implied_domains(options):
        samples = {b.builder_config.name: _first_pictures(b, image) for b in builders}
        check_pictures(name.partition(":")[0], samples)
    frame = pd.concat([_frame(b, named) for b in builders]).astype(str)
    shape, training = features[image].shape, known is None
    if None not in shape and np.prod(shape) <= _MAX_VALUES_IN_MEMORY:
        x = np.concatenate([batch[image] for b in builders for batch in _batches(b, [image])])
        return build_dataset(x, frame[label], frame[domain], options, training, parts=parts)
    paths = [path for b in builders for path in image_ranges(b, image)]
    entries = list(map(Entry, paths, frame[label], frame[domain]))
    return image_dataset(entries, options, training, parts=parts)
