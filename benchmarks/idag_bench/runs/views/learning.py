"""`idag views`: trains CycleGANs between the training domains, and writes every image's views."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import NDArray
from PIL import Image

import idag_data
import idag_jax
from idag_bench.output import figures
from idag_bench.output.console import say
from idag_bench.output.files import atomic_write, write_figure, write_json
from idag_bench.output.locking import sole_writer
from idag_bench.output.progress import progress_bar
from idag_bench.runs.folder import usable_step
from idag_bench.settings.parsing import (
    Settings,
    build_config,
    checked,
    differences,
    setting_types,
    settings_of,
)
from idag_data import Dataset, Examples, InputError
from idag_data.images.bit_depth import Range
from idag_data.images.files import ImageFiles
from idag_data.pipeline.passes import input_batches, stored_batches
from idag_data.pipeline.splits import domain_roles
from idag_data.sources.checks import fingerprint
from idag_data.views.learned import FORMAT_VERSION, LearnedViews, inputs_digest
from idag_jax.core.config import check_fields
from idag_jax.training import hosts
from idag_jax.training.checkpoint import Checkpoints
from idag_jax.training.evaluate import predict_all
from idag_jax.training.sharding import Layout, usable_devices
from rice_jax.cyclegan import CycleGanConfig, cyclegan

_WRITTEN_AT_ONCE = 64
_PIXELS_IN_A_BATCH = 2**15  # Few enough for a CPU's cache.
_ON_THE_SHEET = 8
SMALL_FOR_PHOTOS = {
    "image_size": 96,
    "cyclegan.skip": True,
    "cyclegan.crop_size": 48,
    # With a skip, heavier weights would leave every image as it is.
    "cyclegan.cycle_weight": 2.0,
    "cyclegan.identity_weight": 0.0,
}

Translate = Callable[[Any], NDArray[np.floating]]


@dataclass(frozen=True, kw_only=True)
class ViewsConfig:
    """The settings of `idag views`, apart from those that say how to read the data.

    Attributes:
        size: "paper" for the published settings, or "small", which is the default on a CPU.
        steps: The number of training steps for each pair of domains, or for the one generator.
        batch_size: The number of images from each of the two domains in a step.
        image_size: The side, in pixels, to which image files are resized.
        seed: The seed of the weights, the batches and a digit set's colours.
        checkpoint_every: The number of steps between checkpoints.
        cyclegan: The networks' settings.
    """

    size: Literal["small", "paper"] = "paper"
    steps: int = 200_000
    batch_size: int = 1
    image_size: int = 256
    seed: int = 0
    checkpoint_every: int = 500
    cyclegan: CycleGanConfig = field(default_factory=CycleGanConfig)

    def __post_init__(self) -> None:
        check_fields(self, ("steps", "batch_size", "checkpoint_every"))
        if not 8 <= self.image_size <= 1024 or self.seed >= 2**31:
            raise ValueError("image_size must be from 8 to 1,024, and seed below 2³¹.")


def views_config(settings: Settings, photos: bool = False, stored: Any = None) -> ViewsConfig:
    """Fills in the defaults: the small networks on a CPU, and the paper's elsewhere.

    The learning rate decays over all the steps. Image files, or `photos`, get small networks of
    their own. A folder that has begun keeps its `stored` settings as its defaults.
    """
    settings = checked(settings, setting_types(ViewsConfig))
    size = settings.get("size", "small" if jax.default_backend() == "cpu" else "paper")
    small = ViewsConfig(
        size="small", steps=2000, batch_size=4, image_size=64, cyclegan=CycleGanConfig.small()
    )
    defaults = settings_of(small if size == "small" else ViewsConfig())
    if size == "small" and photos:
        defaults |= SMALL_FOR_PHOTOS
    if stored and stored["size"] == size:
        defaults = settings_of(build_config(stored, ViewsConfig))
    devices = len(usable_devices())
    defaults["batch_size"] = -(-defaults["batch_size"] // devices) * devices
    defaults["cyclegan.decay_steps"] = settings.get("steps") or defaults["steps"]
    return build_config(defaults | settings, ViewsConfig)


def _as_pixels(config: ViewsConfig, domains: dict[str, Examples]) -> tuple[Any, Range]:
    """Returns the domains scaled to [0, 1], and the stored values that 0 and 1 stand for."""
    inputs: list[Any] = [examples.x for examples in domains.values()]
    if isinstance(inputs[0], ImageFiles):
        inputs = [dataclasses.replace(x, size=config.image_size) for x in inputs]
    encoding = idag_data.fit_encoding(inputs)
    if len(encoding.shape) != 3 or (encoding.kind == "array" and min(map(np.min, inputs)) < 0):
        raise InputError("`idag views` takes images, with no negative values.")
    if config.batch_size % (devices := len(usable_devices())):
        raise InputError(f"batch_size must be a multiple of the {devices} devices.")
    try:
        x = jax.ShapeDtypeStruct((1, 2, *encoding.shape), np.float32)
        jax.eval_shape(cyclegan(config.cyclegan).init, jax.random.key(0), {"x": x})
    except ValueError as error:
        raise InputError(f"{error} Lower cyclegan.discriminator_halvings.") from error
    pairs = zip(domains.items(), inputs, strict=True)
    value_range = (encoding.ranges and encoding.ranges.floats) or (0.0, encoding.scale)
    return {name: Examples(encoding(x), examples.y) for (name, examples), x in pairs}, value_range


def _begin(views: LearnedViews, description: dict[str, Any], config: ViewsConfig) -> None:
    """Writes the manifest, and refuses a folder of other files or other views.

    Finished views stay marked as finished, since another trial of a sweep may be reading them.
    """
    finished = False
    if not views.manifest.exists():
        if [path for path in views.path.iterdir() if not path.name.startswith(".")]:
            raise InputError(f"{views.path} holds other files. Give --out a new folder.")
    elif any(views.path.glob("models/*/[0-9]*")):
        saved = views.description()
        before = settings_of(build_config(saved["config"], ViewsConfig))
        changes = differences(before, settings_of(config), {"checkpoint_every"})
        if changes or saved["domains"] != description["domains"]:
            what = f"other settings: {changes}" if changes else "other domains or images"
            raise InputError(f"{views.path} holds views made with {what}. Choose another --out.")
        finished = saved["finished"]
    hosts.all_gather(None)
    if hosts.is_first():
        write_json(views.manifest, description | {"finished": finished})


def _train(
    algorithm: idag_jax.Algorithm, pair: dict[str, Examples], config: ViewsConfig, folder: Path
) -> idag_jax.State:
    share = (jax.process_index(), jax.process_count())
    batches = idag_data.training_batches(
        pair, config.batch_size, seed=config.seed, augmented=False, share=share, as_bytes=True
    )
    checkpoints = Checkpoints(folder)
    with progress_bar(" ↔ ".join(pair), config.steps, usable_step(checkpoints)) as advance:
        try:
            return idag_jax.fit(
                algorithm,
                batches,
                steps=config.steps,
                seed=config.seed,
                checkpoint_dir=checkpoints,
                checkpoint_every=config.checkpoint_every,
                log=lambda record: advance(int(record["step"]), f"cycle {record['cycle']:.3g}"),
            ).state
        except idag_jax.NonFiniteError as error:
            raise InputError(f"{error} Try a lower cyclegan.learning_rate.") from error


def _write(paths: list[Path], x: Any, translate: Translate, value_range: Range) -> None:
    """Translates and saves those views that are not on the disk yet."""
    paths[0].parent.mkdir(exist_ok=True)
    missing = hosts.all_gather([row for row, path in enumerate(paths) if not path.exists()])[0]
    if not isinstance(x, ImageFiles):
        views = (
            value_range[0] + (value_range[1] - value_range[0]) * translate(x) if missing else None
        )
        if views is not None and hosts.is_first():
            with atomic_write(paths[0]) as partial, partial.open("wb") as file:
                np.save(file, views.round().astype(np.uint8) if x.dtype == np.uint8 else views)
        return
    size = _WRITTEN_AT_ONCE * jax.process_count()
    for block, rows in itertools.groupby(missing, lambda row: row // size):
        # Whole blocks, because rounding depends on the batch, and resuming must change no pixel.
        start = block * size
        whole = np.arange(start, min(start + size, len(x)))
        views = (255 * translate(x[whole])).round().astype(np.uint8)
        # Equal images share a file, and two processes must not write the same one.
        files = list({paths[row]: row for row in rows}.values())
        for row in files[hosts.local_rows(len(files))]:
            with atomic_write(paths[row]) as partial:
                Image.fromarray(views[row - start]).save(partial, "PNG")


def _translate(predict: Any, state: idag_jax.State, x: Any) -> NDArray[np.floating]:
    pixels = x.size**2 if isinstance(x, ImageFiles) else x.shape[1] * x.shape[2]
    size = -(-_PIXELS_IN_A_BATCH // pixels) * Layout().batch_scale
    batches = stored_batches(x[hosts.local_rows(len(x))], size)
    return predict_all(predict, state, batches, pixels=True)


def learn_views(
    settings: Settings,
    dataset: Dataset,
    test_domain: str | None,
    train_domains: list[str],
    out: Path,
    wait: bool = False,
) -> Path:
    """Trains or resumes the CycleGANs, writes the views, and returns the contact sheet's path."""
    views = LearnedViews(out)
    stored = views.description()["config"] if any(out.glob("models/*/[0-9]*")) else None
    photos = any(isinstance(examples.x, ImageFiles) for examples in dataset.domains.values())
    config = views_config(settings, photos, stored)
    hosts.check_same(
        lambda: {
            "the digest of the images": fingerprint(dataset)[:16],
            "the choice of domains": (test_domain, train_domains),
            **settings_of(config),
        }
    )
    names, _ = domain_roles(dataset, test_domain, train_domains)
    if len(names) < 2:
        raise InputError(
            "A CycleGAN needs two domains besides the test domain. With one, give `idag train` "
            "ready-made views, such as --views recolour."
        )
    domains, value_range = _as_pixels(config, {name: dataset.domains[name] for name in names})
    description = {
        "format_version": FORMAT_VERSION,
        "domains": {name: inputs_digest(dataset.domains[name].x) for name in names},
        "seed": config.seed,
        "config": settings_of(config),
    }
    algorithm, sheet = cyclegan(config.cyclegan), {}
    at_once = len(names) if config.cyclegan.one_generator else 2
    translators = [
        lambda state, x, side=side: algorithm.predict(state, x)[:, side] for side in range(at_once)
    ]
    with sole_writer(out, wait):
        _begin(views, description, config)
        for group in itertools.combinations(range(len(names)), at_once):
            trained = {names[index]: domains[names[index]] for index in group}
            model = "{}-and-{}".format(*group) if at_once == 2 else "all"
            state = _train(algorithm, trained, config, out / "models" / model)
            for target, source in itertools.permutations(group, 2):
                say(f"Writing {names[source]} in the look of {names[target]}")
                x = domains[names[source]].x
                translate = functools.partial(_translate, translators[group.index(target)], state)
                _write(views.files(source, target, x), x, translate, value_range)
                examples = x[np.linspace(0, len(x) - 1, min(len(x), _ON_THE_SHEET)).astype(int)]
                sheet[source, -1] = names[source], np.concatenate(list(input_batches(examples)))
                sheet[source, target] = f"→ {names[target]}", translate(examples)
        hosts.all_gather(None)  # Every process has written its views.
        if hosts.is_first():
            figure = figures.contact_sheet([sheet[key] for key in sorted(sheet)])
            write_figure(out / "contact-sheet.png", figure, 100)
            write_json(views.manifest, description | {"finished": True})
    return out / "contact-sheet.png"
