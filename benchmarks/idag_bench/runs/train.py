"""Training runs, from their configs to their results."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from idag_bench import material
from idag_bench.settings.model import WITH_RICE, build_algorithm, hyper_of, without_hyper
from idag_bench.settings.parsing import RunConfig
from idag_bench.output.console import say
from idag_bench.runs.graph import save_graph
from idag_bench.output.locking import sole_writer
from idag_bench.runs.data import Material, Prepared, material_key
from idag_bench.output.progress import counting
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.scoring import Scorer
from idag_bench.output.summaries import show_data
from idag_data import Dataset, InputError
from idag_data.errors import listed
from idag_jax import Algorithm, FitResult, NonFiniteError
from idag_jax.training import hosts
from idag_jax.training.loop import Plan, fit_together
from idag_jax.training.monitor import Record, Trial


class Run(NamedTuple):
    """What to train, and where."""

    config: RunConfig
    folder: RunFolder


class Finished(NamedTuple):
    """What `result.json` holds, and the states behind it."""

    result: dict[str, Any]
    fitted: FitResult


class Trainer:
    """Trains one run after another, and repeats nothing that they share.

    It keeps the latest data, prepared, and every algorithm with its compiled programs.
    """

    def __init__(self) -> None:
        self._key: Any = None
        self._prepared: Prepared | None = None
        self._checked: set[RunConfig] = set()
        self._algorithms: dict[Any, Algorithm] = {}
        self._weights: dict[Any, Path | None] = {}
        self._keepers: dict[Path, RunFolder] = {}

    def use(self, config: RunConfig, dataset: Dataset) -> Material:
        if material_key(config) != self._key:
            self._material, self._prepared = Material(config, dataset), None
            self._key = material_key(config)
        if (model := _model_of(config)) not in self._checked:
            self._material.check_model(model)
            self._checked.add(model)
        return self._material

    def _weights_for(self, run: Run, start: int) -> Path | None:
        """A resumed run has its own, in its checkpoint or beside it."""
        if start:
            return run.folder.weights if run.config.frozen else None
        key = run.config.backbone, run.config.model.weights
        if key not in self._weights:
            self._weights[key] = material.published_weights(run.config)
        return self._weights[key]

    def _algorithm(self, config: RunConfig, prepared: Prepared, weights: Path | None) -> Algorithm:
        preparation, model = prepared.preparation, _model_of(config)
        in_step = () if config.frozen else tuple(self._material.functions.values())
        key = model, preparation.task, not config.frozen and weights, in_step
        if key not in self._algorithms:
            self._algorithms[key] = build_algorithm(model, preparation.task, weights, in_step)
        return self._algorithms[key]

    def ready(self, run: Run, start: int) -> tuple[Prepared, Algorithm, Path | None]:
        weights = self._weights_for(run, start)
        prepared = self._prepared = self._prepared or self._material.prepared(weights)
        return prepared, self._algorithm(run.config, prepared, weights), weights

    def train(
        self, runs: Sequence[Run], start: int, title: str, lines: int = 10
    ) -> list[Finished | NonFiniteError]:
        """In one program. The runs differ only in `hyper_of`, and `use` has had one of them."""
        config, facts = runs[0].config, self._material.facts
        prepared, algorithm, weights = self.ready(runs[0], start)
        hosts.from_all(None)  # Every process has read the folder before the first writes to it.
        for run in runs:
            run.folder.begin(run.config, facts | dataclasses.asdict(prepared.preparation), start)
            if config.frozen and weights and not start:
                run.folder.keep_weights(weights, self._keepers.get(weights))
                self._keepers[weights] = run.folder
        scorers = [Scorer(*run, prepared.preparation, prepared.split, algorithm) for run in runs]
        outcomes: list[Finished | NonFiniteError] = []
        with counting(title, config.steps, start, lines) as advance:
            fits = _fit(scorers, prepared, advance)
        for scorer, fitted in zip(scorers, fits, strict=True):
            if isinstance(fitted, NonFiniteError):
                outcomes.append(fitted)
            else:
                scorer.folder.finish(result := scorer.result(fitted, facts))
                outcomes.append(Finished(result, fitted))
        return outcomes


def _model_of(config: RunConfig) -> RunConfig:
    """Equal for runs whose step is the same function."""
    return dataclasses.replace(without_hyper(config), seed=0, test_domain=None, train_domains=())


def _fit(
    scorers: list[Scorer], prepared: Prepared, advance: Callable[[int, str], None]
) -> list[FitResult | NonFiniteError]:
    config, batches = scorers[0].config, prepared.batches
    plan = Plan(
        steps=config.steps,
        seed=config.seed,
        validate_every=config.validate_every,
        full_pass=prepared.full_pass,
        checkpoint_every=config.checkpoint_every,
        log_every=config.log_every,
        swad=config.valley if config.swad else None,
    )

    def trial(scorer: Scorer) -> Trial:
        def log(record: Record) -> None:
            scorer.folder.append(record)
            figures = (f"{key} {record[key]:.3g}" for key in ("loss", "h") if key in record)
            advance(int(record["step"]), "  ".join(figures))

        return Trial(
            validate=scorer.validate,
            checkpoint_dir=scorer.folder.checkpoints,
            log=log,
            hyper=hyper_of(scorer.config),
        )

    return fit_together(scorers[0].algorithm, batches, list(map(trial, scorers)), plan)


def train(config: RunConfig, dataset: Dataset, out: Path) -> Finished:
    """Trains, or resumes, the run in `out`."""
    trainer, folder = Trainer(), RunFolder(out)
    with sole_writer(out):
        used = trainer.use(config, dataset)
        show_data(used.dataset, used.split)
        alone = [name for name in used.split.train if name not in used.split.validation]
        if alone and config.validation_share:
            say(f"Warning: a domain of one example trains, and is not validated: {listed(alone)}.")
        start = folder.check_resumable(config, used.facts)
        if config.views and config.algorithm not in WITH_RICE:
            say(f"{config.algorithm} takes the views as augmentation, with no consistency term.")
        say(f"Resuming at step {start}" if start else "Starting the input pipeline")
        (outcome,) = trainer.train([Run(config, folder)], start, f"{config.algorithm} step")
        if isinstance(outcome, NonFiniteError):
            saved = folder.checkpoints.steps()
            left = (
                f"The last good checkpoint is step {saved[-1]}." if saved else "Nothing was saved."
            )
            raise InputError(f"{outcome} {left} Try a lower learning_rate.") from outcome
        if outcome.result["graph"] and hosts.is_first():
            selected = hosts.local(outcome.fitted.selected)
            save_graph(selected, used.encoding.features, folder.records(), out)
    return outcome
