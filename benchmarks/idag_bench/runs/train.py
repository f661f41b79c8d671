"""Training runs, from their configs to their results."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from idag_bench.output.console import say
from idag_bench.output.locking import sole_writer
from idag_bench.output.progress import counting
from idag_bench.output.solving import solving
from idag_bench.output.summaries import show_data
from idag_bench.runs import plugin_check
from idag_bench.runs.across_hosts import common_to_hosts
from idag_bench.runs.checks import check_batches, check_model
from idag_bench.runs.data import EncodedData, InputSettings, RunData
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.graph import save_graph
from idag_bench.runs.scoring import Scorer
from idag_bench.runs.sources import data_folders
from idag_bench.settings.config import RunConfig
from idag_bench.settings.model import BackboneSettings, ModelSettings
from idag_data import Dataset, InputError
from idag_data.cache import file_digest
from idag_jax import Algorithm, FitResult, NonFiniteError, State
from idag_jax.backbones.pretrained import network_size
from idag_jax.backbones.weights import find_weights
from idag_jax.training import hosts, signals
from idag_jax.training.loop import Plan, fit_together
from idag_jax.training.monitor import Record, Trial

Log = Callable[[dict[str, Any]], None]


class Run(NamedTuple):
    """What to train, and where."""

    config: RunConfig
    folder: RunFolder
    log: Log | None = None


class Finished(NamedTuple):
    """What `result.json` holds, and the states behind it."""

    result: dict[str, Any]
    fitted: FitResult


class Weights(NamedTuple):
    """The file that a backbone starts from, and its size if that is not the usual one."""

    path: Path | None
    size: dict[str, int]


def starting_weights(backbone: BackboneSettings, frozen: bool) -> Weights:
    """Finds or downloads a backbone's weights, and checks that a frozen one's are its own."""
    if not backbone.weights:
        return Weights(None, {})
    say(f"Getting the weights {backbone.source}")
    if not frozen and jax.default_backend() == "cpu":
        say("Fine-tuning on a CPU takes seconds a step. With --frozen the whole run takes minutes.")
    size = network_size(backbone.name, path := find_weights(backbone.source))
    if frozen:  # With every feature cached, nothing else would open the file.
        dataclasses.replace(backbone, size=tuple(size.items())).build(path)
    return Weights(path, size)


class Trainer:
    """Trains one run after another, and repeats nothing that they share.

    It keeps the latest data, encoded, and every algorithm with its compiled programs.
    """

    def __init__(self) -> None:
        self._data: RunData | None = None
        self._checked: set[ModelSettings] = set()
        self._weights = functools.cache(starting_weights)
        self._build = functools.cache(ModelSettings.build)
        self._keepers: dict[Path, RunFolder] = {}

    def use(self, config: RunConfig, dataset: Dataset) -> RunData:
        """Splits the data for a run, and checks that the run can train on it."""
        settings = InputSettings.of(config)
        if not self._data or self._data.settings != settings:
            self._data = RunData(settings, dataset)
        check_batches(config, self._data)
        if (model := ModelSettings.of(config).without_hyper()) not in self._checked:
            check_model(config, self._data)
            self._checked.add(model)
        return self._data

    def ready(self, run: Run, start: int) -> tuple[EncodedData, Algorithm, Weights]:
        """A resumed run has its own weights, in its checkpoint or beside it."""
        assert self._data
        model, frozen = ModelSettings.of(run.config).without_hyper(), run.config.frozen
        if start:
            size = run.folder.description().get("network_size", {})
            weights = Weights(run.folder.weights if frozen else None, size)
        else:
            backbone = model.extractor or model.backbone
            weights = hosts.together(lambda: self._weights(backbone, frozen))
            hosts.check_same(
                lambda: {"the digest of the weights": weights.path and file_digest(weights.path)}
            )
        model, path = model.sized(weights.size), weights.path
        data = self._data.encoded((model.extractor, path) if model.extractor and path else None)
        task = data.preprocessing.task
        if model.spec.solved:
            prompts = None if start else self._data.prompts
            names, origins = prompts and prompts.class_embeddings, self._data.encoding.origins
            return data, model.build(task, None, (), names, origins), weights
        in_step = (None, ()) if frozen else (path, tuple(self._data.functions.values()))
        return data, self._build(model, task, *in_step), weights

    def begin(
        self, runs: Sequence[Run], start: int, more: dict[str, Any] | None = None
    ) -> tuple[EncodedData, list[Scorer]]:
        """Describes the runs in their folders, with any `more` facts."""
        assert self._data
        data, algorithm, (weights, size) = self.ready(runs[0], start)
        config, facts, fitted_data = runs[0].config, self._data.facts, data.preprocessing
        if config.components.algorithm.needs_class_names:  # It has seen no class shares.
            even = tuple(1 / len(fitted_data.classes) for _ in fitted_data.classes)
            fitted_data = dataclasses.replace(fitted_data, class_shares=even)
        described = facts | dataclasses.asdict(fitted_data) | {"network_size": size}
        hosts.from_all(None)  # Every process has read the folder before the first writes to it.
        for run in runs:
            run.folder.begin(run.config, described | (more or {}), start)
            run.folder.keep_profile(data.profile)
            if config.frozen and weights and not start:
                run.folder.keep_weights(weights, self._keepers.get(weights))
                self._keepers[weights] = run.folder
        return data, [
            Scorer(run.config, run.folder, data.preprocessing, data.split, algorithm)
            for run in runs
        ]

    def _plugin_check(self, scorer: Scorer, selected: State) -> dict[str, Any]:
        features: Any = next(iter(scorer.split.train.values())).x
        shape = features.shape[1:] if scorer.config.frozen else scorer.preprocessing.encoding.shape
        state = hosts.local(selected)
        outputs = plugin_check.probe(scorer.algorithm, state, shape)
        return {"step": int(state.step), "shape": list(shape), "outputs": outputs}

    def finish(
        self, scorer: Scorer, fitted: FitResult, more: dict[str, Any] | None = None
    ) -> Finished:
        """Scores a run and writes its result, with any `more` keys."""
        assert self._data
        scored, more = fitted, {"warnings": list(self._data.warnings)} | (more or {})
        if fitted.last_average is not None:  # So a rule that takes the last step gets the average.
            scored = FitResult(fitted.last_average, fitted.selected, fitted.history)
            more = more | {"moving_average": _moving_average(fitted.averaged_steps)}
        if plugin_check.names_of(scorer.config) and self._data.encoding.kind != "nested":
            more = more | {"plugin_check": self._plugin_check(scorer, fitted.selected)}
        scorer.folder.finish(result := scorer.result(scored, self._data.facts) | more)
        return Finished(result, fitted)

    def train(
        self, runs: Sequence[Run], start: int, title: str, lines: int = 10
    ) -> list[Finished | NonFiniteError]:
        """Trains runs that differ only in `hyper` in one program. `use` has had one of them."""
        data, scorers = self.begin(runs, start)
        config = runs[0].config
        if config.components.algorithm.solved:
            progress: Any = solving(title.removesuffix(" step"), lines, signals.stop_if_relayed)
        else:
            progress = counting(title, config.steps, start, lines)
        with progress as advance:
            fits = _fit(scorers, [run.log for run in runs], data, advance)
        return [
            fitted if isinstance(fitted, NonFiniteError) else self.finish(scorer, fitted)
            for scorer, fitted in zip(scorers, fits, strict=True)
        ]


def _moving_average(steps: range | None) -> dict[str, Any]:
    if not steps:
        summary = "The selected step comes before the moving average starts, so it is no average."
        return {"first_step": None, "last_step": None, "summary": summary}
    summary = f"The model is the mean of the weights over steps {steps[0]} to {steps[-1]}."
    return {"first_step": steps[0], "last_step": steps[-1], "summary": summary}


def _fit(
    scorers: list[Scorer],
    logs: list[Log | None],
    data: EncodedData,
    advance: Callable[[int, str], None],
) -> list[FitResult | NonFiniteError]:
    config, algorithm = scorers[0].config, scorers[0].algorithm
    plan = Plan(
        steps=config.steps,
        seed=config.seed,
        validate_every=config.validate_every,
        full_pass=functools.partial(data.full_pass, views=bool(algorithm.solve)),
        checkpoint_every=config.checkpoint_every,
        log_every=config.log_every,
        swad=config.valley if config.swad else None,
        average_from=config.average_from,
        shard_state=config.shard_state,
    )

    def trial(scorer: Scorer, users_log: Log | None) -> Trial:
        validations: dict[float, dict[str, Any]] = {}

        def validate(state: State) -> float:
            validation = validations[int(state.step)] = scorer.validation_record(state)
            return scorer.selection_score(validation)

        def log(record: Record) -> None:
            record = {name: value for name, value in record.items() if name != "validation"}
            scorer.folder.append(record)
            if validation := validations.pop(record["step"], None):
                scorer.folder.append(validation)
            if users_log:
                users_log(record | (scorer.logged_scores(validation) if validation else {}))
            figures = (f"{key} {record[key]:.3g}" for key in ("loss", "h") if key in record)
            advance(int(record["step"]), "  ".join(figures))

        return Trial(
            validate=validate,
            checkpoint_dir=scorer.folder.checkpoints,
            log=log,
            hyper=ModelSettings.of(scorer.config).hyper(),
        )

    # A solved head's steps only report its loss, so they need no input pipeline.
    batches = itertools.cycle([next(data.full_pass())]) if algorithm.solve else data.batches
    return fit_together(algorithm, batches, list(map(trial, scorers, logs)), plan)


def train(
    config: RunConfig,
    dataset: Dataset,
    out: Path,
    trainer: Trainer | None = None,
    log: Log | None = None,
) -> Finished:
    """Trains, or resumes, the run in `out`."""
    trainer, folder, spec = trainer or Trainer(), RunFolder(out), config.components.algorithm
    hosts.together(lambda: folder.check_destination(config, data_folders(config.data, dataset)))
    with sole_writer(out):
        data = hosts.together(lambda: trainer.use(config, dataset))
        hosts.check_same(lambda: common_to_hosts(config, data))
        show_data(data.dataset, data.split, data.warnings)
        start = folder.check_resumable(config, data.facts)
        if config.views and not (spec.view_loss or spec.solved):
            say(f"{spec.name} takes the views as augmentation, with no consistency term.")
        if spec.solved and not config.frozen and config.backbone != "linear":
            say(f"Warning: {spec.name} chooses its own models, and does not read --backbone.")
        if config.head_first >= config.steps:
            say(f"Warning: the backbone will not train before step {config.head_first + 1}.")
        first = "Fitting the candidates" if spec.solved else "Starting the input pipeline"
        say(f"Resuming at step {start}" if start else first)
        (outcome,) = trainer.train([Run(config, folder, log)], start, f"{spec.name} step")
        if isinstance(outcome, NonFiniteError):
            saved = folder.checkpoints.steps()
            left = (
                f"The last good checkpoint is step {saved[-1]}." if saved else "Nothing was saved."
            )
            raise InputError(f"{outcome} {left} Try a lower learning_rate.") from outcome
        if spec.graph and hosts.is_first():
            selected = hosts.local(outcome.fitted.selected)
            save_graph(spec, selected, data.encoding.features, folder.records(), out, config.label)
    return outcome
