"""One training run, from its config to its result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import idag_data
import idag_jax
from idag_bench.catalog import build_algorithm, uses_views
from idag_bench.config import RunConfig
from idag_bench.console import say
from idag_bench.graph_summary import summarize_graph
from idag_bench.progress import training_progress
from idag_bench.run_folder import RunFolder
from idag_data import Examples, InputError, Split
from idag_jax import Algorithm, State
from idag_jax.training.checkpoint import CheckpointError

Scores = dict[str, dict[str, float]]


def _score(algorithm: Algorithm, state: State, domains: Mapping[str, Examples]) -> Scores:
    return {
        name: idag_jax.evaluate(algorithm, state, idag_data.evaluation_batches(examples))
        for name, examples in domains.items()
    }


def _mean_accuracy(scores: Scores) -> float:
    return float(np.mean([each["accuracy"] for each in scores.values()]))


def _describe(algorithm: Algorithm, state: State, split: Split) -> dict[str, Any]:
    seen, unseen = _score(algorithm, state, split.validation), _score(algorithm, state, split.test)
    test = next(iter(unseen.values()), {})
    return {
        "step": int(state.step),
        "test_accuracy": test.get("accuracy"),
        "test_loss": test.get("loss"),
        "validation_accuracy": _mean_accuracy(seen),
        "accuracy": {name: each["accuracy"] for name, each in (seen | unseen).items()},
        "scores": seen | unseen,
        "graph": summarize_graph(state),
    }


def _check_runnable(config: RunConfig, algorithm: Algorithm, split: Split) -> None:
    devices = jax.local_device_count()
    if config.batch_size % devices:
        raise InputError(f"batch_size must be a multiple of {devices}, the number of devices.")
    if uses_views(config) and not any(examples.views for examples in split.train.values()):
        raise InputError(
            f"{config.algorithm} needs views, and these training domains have none "
            "that do not come from the test domain."
        )
    x = next(idag_data.evaluation_batches(next(iter(split.train.values())), 1))["x"]
    try:
        jax.eval_shape(algorithm.init, jax.random.key(0), {"x": x[:, None]})
    except ValueError as error:
        raise InputError(f"{config.backbone} does not fit this data: {error}") from error


def train(config: RunConfig, out: Path) -> tuple[dict[str, Any], idag_jax.FitResult]:
    """Trains, or resumes, the run in `out`. The test domain is read only once training is over."""
    folder = RunFolder(out)
    start = folder.check_resumable(config)
    say(f"Loading {config.data}")
    dataset = idag_data.load(config.data, data_dir=config.data_dir, seed=config.seed)
    split = idag_data.split(
        dataset,
        test_domain=config.test_domain,
        train_domains=config.train_domains,
        validation_share=config.validation_share,
        seed=config.seed,
    )
    algorithm = build_algorithm(config, idag_jax.Classification(len(dataset.classes)))
    _check_runnable(config, algorithm, split)
    domains = {"train_domains": list(split.train), "test_domain": next(iter(split.test), None)}
    folder.begin(config, {"classes": dataset.classes, **domains}, start)

    def validate(state: State) -> float:
        scores = _score(algorithm, state, split.validation)
        folder.append({"step": int(state.step), "validation": scores})
        return _mean_accuracy(scores) if config.selection == "validation" else int(state.step)

    say(f"Resuming at step {start}" if start else "Starting the input pipeline and compiling")
    batches = idag_data.training_batches(
        split.train, config.batch_size, seed=config.seed, views=uses_views(config)
    )
    with training_progress(config.algorithm, start, config.steps) as advance:

        def log(record: dict[str, float]) -> None:
            folder.append(record)
            advance(record)

        try:
            fitted = idag_jax.fit(
                algorithm,
                batches,
                steps=config.steps,
                seed=config.seed,
                validate=validate,
                validate_every=config.validate_every,
                checkpoint_dir=folder.checkpoints.folder,
                checkpoint_every=config.checkpoint_every,
                log=log,
                log_every=config.log_every,
            )
        except CheckpointError as error:
            raise InputError(str(error)) from error
        except idag_jax.NonFiniteError as error:
            saved = folder.checkpoints.steps()
            left = (
                f"The last good checkpoint is step {saved[-1]}." if saved else "Nothing was saved."
            )
            raise InputError(f"{error} {left} Try a lower learning_rate.") from error

    last = _describe(algorithm, fitted.state, split)
    same = int(fitted.selected.step) == last["step"]
    peaks = [record["peak_h"] for record in folder.records() if "peak_h" in record]
    result = {
        "algorithm": config.algorithm,
        "data": config.data,
        "seed": config.seed,
        **domains,
        "selection": config.selection,
        **(last if same else _describe(algorithm, fitted.selected, split)),
        "peak_h": max([*peaks, last["graph"]["h"]]) if last["graph"] else None,
        "last": last,
    }
    folder.finish(result)
    return result, fitted
