"""One training run, from its config to its result."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import idag_data
import idag_jax
from idag_bench.catalog import build_algorithm, build_backbone, uses_views
from idag_bench.config import RunConfig
from idag_bench.console import say
from idag_bench.learned import graph_of, save_graph, summarize_drift, summarize_graph
from idag_bench.preparation import Preparation, prepare
from idag_bench.progress import counting
from idag_bench.report import show_data
from idag_bench.run_folder import RunFolder
from idag_data import Dataset, Examples, InputError, Split
from idag_data.checks import fingerprint
from idag_data.pipeline import input_batches
from idag_jax import Algorithm, State
from idag_jax.backbones.pretrained import PUBLISHED
from idag_jax.backbones.weights import find_weights
from idag_jax.drift import uncorrected
from idag_jax.training import scores
from idag_jax.training.evaluate import predict_all

Scores = dict[str, dict[str, Any]]


def _mean(by_domain: Scores, name: str) -> float:
    """Over the domains in which the score is defined."""
    values = [each[name] for each in by_domain.values() if not math.isnan(each.get(name, math.nan))]
    return float(np.mean(values)) if values else math.nan


@dataclasses.dataclass(frozen=True)
class _Training:
    config: RunConfig
    folder: RunFolder
    preparation: Preparation
    split: Split
    algorithm: Algorithm

    @property
    def feature_names(self) -> list[str]:
        """Of the inputs, if they are a table's."""
        return [name for column in self.preparation.encoding.columns for name in column.features]

    def score(self, state: State, domains: Mapping[str, Examples], intervals: bool) -> Scores:
        found: Scores = {}
        for name, examples in domains.items():
            outputs = predict_all(self.algorithm.predict, state, input_batches(examples.x))
            measure = scores.with_intervals if intervals else scores.scores
            found[name] = measure(
                self.algorithm.task, self.preparation.in_units(outputs), examples.y
            )
        return found

    def validate(self, state: State) -> float:
        config, step = self.config, int(state.step)
        state = uncorrected(state) if config.algorithm == "idag-drift" else state
        by_domain = self.score(state, self.split.validation, intervals=False)
        self.folder.append({"step": step, "validation": by_domain})
        if config.selection == "last":
            return step
        if graph_of(state) is not None and step <= config.idag.warmup_steps:
            return math.nan  # Never selected: without its graph, the model is not yet iDAG.
        sign = -1 if config.select_by in scores.LOWER_IS_BETTER else 1
        return sign * _mean(by_domain, config.select_by)

    def describe(self, state: State) -> dict[str, Any]:
        seen = self.score(state, self.split.validation, intervals=True)
        unseen = self.score(state, self.split.test, intervals=True)
        test = next(iter(unseen.values()), {})
        return {
            "step": int(state.step),
            "test_accuracy": test.get("accuracy"),
            "test_loss": test.get("loss"),
            "validation_accuracy": _mean(seen, "accuracy"),
            "accuracy": {name: each.get("accuracy") for name, each in (seen | unseen).items()},
            "scores": seen | unseen,
            "graph": summarize_graph(state, self.feature_names),
            "drift": summarize_drift(state, self.feature_names),
        }

    def fit(self, start: int) -> idag_jax.FitResult:
        config, checkpoints = self.config, self.folder.checkpoints
        say(f"Resuming at step {start}" if start else "Starting the input pipeline")
        train = {name: self.preparation.for_training(e) for name, e in self.split.train.items()}
        batches = idag_data.training_batches(
            train,
            config.batch_size,
            seed=config.seed,
            views=uses_views(config),
            augmented=config.augment,
        )
        with counting(f"{config.algorithm} step", config.steps, start) as advance:

            def log(record: dict[str, float]) -> None:
                self.folder.append(record)
                figures = (f"{key} {record[key]:.3g}" for key in ("loss", "h") if key in record)
                advance(int(record["step"]), "  ".join(figures))

            try:
                return idag_jax.fit(
                    self.algorithm,
                    batches,
                    steps=config.steps,
                    seed=config.seed,
                    validate=self.validate,
                    validate_every=config.validate_every,
                    full_pass=lambda: idag_data.full_pass(train, jax.local_device_count()),
                    checkpoint_dir=checkpoints.folder,
                    checkpoint_every=config.checkpoint_every,
                    log=log,
                    log_every=config.log_every,
                )
            except idag_jax.NonFiniteError as error:
                saved = checkpoints.steps()
                left = (
                    f"The last good checkpoint is step {saved[-1]}."
                    if saved
                    else "Nothing was saved."
                )
                raise InputError(f"{error} {left} Try a lower learning_rate.") from error


def _weights(config: RunConfig, folder: RunFolder, start: int) -> Path | None:
    """The file that the backbone starts from. A resumed run has its own."""
    if config.backbone not in PUBLISHED or config.model.weights == "none":
        return None
    if start:
        return folder.weights if config.frozen else None
    source = config.model.weights
    source = PUBLISHED[config.backbone].repository if source == "default" else source
    say(f"Getting the weights {source}")
    if not config.frozen and jax.default_backend() == "cpu":
        say("Fine-tuning on a CPU takes seconds a step. With --frozen the whole run takes minutes.")
    return find_weights(source)


def _check_fit(config: RunConfig, split: Split) -> None:
    """Finds what would fail later, before anything slow is done or anything is written."""
    devices = jax.local_device_count()
    if config.batch_size % devices:
        raise InputError(f"batch_size must be a multiple of {devices}, the number of devices.")
    if uses_views(config) and not any(examples.views for examples in split.train.values()):
        raise InputError(
            f"{config.algorithm} needs views, and these training domains have none "
            "that do not come from the test domain."
        )
    shape = idag_data.fit_encoding(examples.x for examples in split.train.values()).shape
    x, key = jax.ShapeDtypeStruct((1, *shape), np.float32), jax.random.key(0)
    try:
        if config.frozen:
            x, _ = jax.eval_shape(build_backbone(config, None).init_with_output, key, x)
        batch = {"x": jax.ShapeDtypeStruct((1, *x.shape), np.float32)}
        jax.eval_shape(build_algorithm(config, idag_jax.Regression()).init, key, batch)
    except ValueError as error:
        raise InputError(f"{config.backbone} does not fit this data: {error}") from error


def train(
    config: RunConfig, dataset: Dataset, out: Path
) -> tuple[dict[str, Any], idag_jax.FitResult]:
    """Trains, or resumes, the run in `out`. The test domain is scored only after training."""
    folder, digest = RunFolder(out), fingerprint(dataset)
    start = folder.check_resumable(config, digest)
    split = idag_data.split(
        dataset,
        test_domain=config.test_domain,
        train_domains=config.train_domains,
        validation_share=config.validation_share,
        seed=config.seed,
    )
    show_data(dataset, split)
    _check_fit(config, split)
    if not uses_views(config):
        split = split.map(lambda examples: dataclasses.replace(examples, views={}))
    weights = _weights(config, folder, start)
    preparation, split = prepare(config, dataset.classes, split, weights)
    algorithm = build_algorithm(config, preparation.task, weights)
    training = _Training(config, folder, preparation, split, algorithm)

    domains = {"train_domains": list(split.train), "test_domain": next(iter(split.test), None)}
    facts = domains | dataclasses.asdict(preparation) | {"data_fingerprint": digest}
    folder.begin(config, facts, start)
    if config.frozen and weights and not start:
        folder.keep_weights(weights)
    fitted = training.fit(start)

    last = training.describe(fitted.state)
    same = int(fitted.selected.step) == last["step"]
    peaks = [record["peak_h"] for record in folder.records() if "peak_h" in record]
    result = {
        "algorithm": config.algorithm,
        "data": config.data,
        "seed": config.seed,
        **domains,
        "selection": config.selection,
        "select_by": config.select_by,
        **(last if same else training.describe(fitted.selected)),
        "peak_h": max([*peaks, last["graph"]["h"]]) if last["graph"] else None,
        "last": last,
    }
    save_graph(fitted.selected, training.feature_names, folder.records(), folder.path)
    folder.finish(result)
    return result, fitted
