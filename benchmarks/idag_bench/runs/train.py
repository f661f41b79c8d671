"""Trains or solves prepared runs, and writes their folders and their results."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from idag_bench.output.console import say
from idag_bench.output.locking import sole_writer
from idag_bench.output.progress import progress_bar, solving
from idag_bench.output.summaries import show_data
from idag_bench.runs import plugin_check
from idag_bench.runs.across_hosts import common_to_hosts
from idag_bench.runs.data import RunData
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.graph import save_graph
from idag_bench.runs.preparing import Prepared, Workspace
from idag_bench.runs.scoring import Scorer
from idag_bench.runs.sources import data_folders
from idag_bench.settings.components import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_data import Dataset, InputError
from idag_jax import FitResult, NonFiniteError, Solver, State
from idag_jax.training import hosts, signals
from idag_jax.training.averaging import with_means
from idag_jax.training.loop import Plan, fit_together
from idag_jax.training.monitor import Record, Trial
from idag_jax.training.solving import fit_solver

Log = Callable[[dict[str, Any]], None]
Advance = Callable[[int, str], None]


class Run(NamedTuple):
    """A run to train: its settings, its folder, and the user's function for its records."""

    config: RunConfig
    folder: RunFolder
    log: Log | None = None


class Finished(NamedTuple):
    """A finished run: the contents of `result.json`, and the states behind them."""

    result: dict[str, Any]
    fitted: FitResult


def begin(
    prepared: Prepared, runs: Sequence[Run], more: dict[str, Any] | None = None
) -> list[Scorer]:
    """Writes each run's description, with any `more` facts, and returns the runs' scorers."""
    encoded, (weights, size), config = prepared.encoded, prepared.weights, runs[0].config
    preprocessing, solver = encoded.preprocessing, config.components.solver
    if solver and solver.needs_class_names:  # It has seen no class shares.
        even = tuple(1 / len(preprocessing.classes) for _ in preprocessing.classes)
        preprocessing = dataclasses.replace(preprocessing, class_shares=even)
    facts = prepared.data.facts | dataclasses.asdict(preprocessing) | {"network_size": size}
    hosts.all_gather(None)  # Every process has read the folder before the first writes to it.
    for run in runs:
        run.folder.begin(run.config, facts | (more or {}), prepared.start)
        run.folder.keep_profile(encoded.profile)
        if config.frozen and weights and not prepared.start:
            run.folder.keep_weights(weights, prepared.weight_copies.get(weights))
            prepared.weight_copies[weights] = run.folder
    return [
        Scorer(run.config, run.folder, encoded.preprocessing, encoded.split, prepared.model)
        for run in runs
    ]


def _plugin_check(scorer: Scorer, selected: State) -> dict[str, Any]:
    features: Any = next(iter(scorer.split.train.values())).x
    shape = features.shape[1:] if scorer.config.frozen else scorer.preprocessing.encoding.shape
    state = hosts.local(with_means(selected, None))
    outputs = plugin_check.probe(scorer.algorithm, state, shape)
    return {"step": int(state.step), "shape": list(shape), "outputs": outputs}


def _moving_average(steps: range | None) -> dict[str, Any]:
    if not steps:
        summary = "The selected step comes before the moving average starts, so it is no average."
        return {"first_step": None, "last_step": None, "summary": summary}
    summary = f"The model is the mean of the weights over steps {steps[0]} to {steps[-1]}."
    return {"first_step": steps[0], "last_step": steps[-1], "summary": summary}


def finish(
    data: RunData, scorer: Scorer, fitted: FitResult, more: dict[str, Any] | None = None
) -> Finished:
    """Scores a run and writes its result, with any `more` keys."""
    scored, more = fitted, {"warnings": list(data.warnings)} | (more or {})
    if fitted.last_average is not None:  # So a rule that takes the last step gets the average.
        scored = FitResult(fitted.last_average, fitted.selected, fitted.history)
        more = more | {"moving_average": _moving_average(fitted.averaged_steps)}
    if plugin_check.names_of(scorer.config) and data.encoding.kind != "nested":
        more = more | {"plugin_check": _plugin_check(scorer, fitted.selected)}
    scorer.folder.finish(result := scorer.result(scored, data.facts) | more)
    return Finished(result, fitted)


def _trial(scorer: Scorer, users_log: Log | None, advance: Advance) -> Trial:
    """Connects the loop to a run: to its validation, its `metrics.jsonl` and its checkpoints."""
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


def fit_runs(
    prepared: Prepared, runs: Sequence[Run], title: str, lines: int = 10
) -> list[Finished | NonFiniteError]:
    """Trains or solves runs to their end. Several train at once under `vmap`.

    They may differ only in numeric settings. `title` and `lines` are for the progress display.
    """
    scorers, config, encoded = begin(prepared, runs), runs[0].config, prepared.encoded
    plan = Plan(
        steps=config.steps,
        seed=config.seed,
        validate_every=config.validate_every,
        full_pass=encoded.full_pass,
        checkpoint_every=config.checkpoint_every,
        log_every=config.log_every,
        swad=config.valley if config.swad else None,
        average_from=config.average_from,
        shard_state=config.shard_state,
    )

    def trials(advance: Advance) -> list[Trial]:
        return [_trial(scorer, run.log, advance) for scorer, run in zip(scorers, runs, strict=True)]

    fits: Sequence[FitResult | NonFiniteError]
    if isinstance(model := prepared.model, Solver):
        plan = dataclasses.replace(plan, full_pass=functools.partial(encoded.full_pass, views=True))
        with solving(title, lines, signals.stop_if_interrupted) as advance:
            fits = [fit_solver(model, (), trial, plan) for trial in trials(advance)]
    else:
        with progress_bar(f"{title} step", config.steps, prepared.start, lines) as advance:
            fits = fit_together(model, encoded.batches, trials(advance), plan)
    return [
        fitted if isinstance(fitted, NonFiniteError) else finish(prepared.data, scorer, fitted)
        for scorer, fitted in zip(scorers, fits, strict=True)
    ]


def _announce(config: RunConfig, start: int) -> None:
    """Says what comes next, and which of the settings may not do what the user expects."""
    spec = config.components.algorithm
    if config.components.solver:
        if not config.frozen and config.backbone != "linear":
            say(f"Warning: {spec.name} chooses its own models, and does not read --backbone.")
        first = "Fitting the candidates"
    else:
        if config.views and not spec.view_loss:
            say(f"{spec.name} takes the views as augmentation, with no consistency term.")
        if config.head_first >= config.steps:
            say(f"Warning: the backbone will not train before step {config.head_first + 1}.")
        first = "Starting the input pipeline"
    say(f"Resuming at step {start}" if start else first)


def train(
    config: RunConfig,
    dataset: Dataset,
    out: Path,
    workspace: Workspace | None = None,
    log: Log | None = None,
) -> Finished:
    """Trains, or resumes, the run in `out`."""
    workspace, folder, spec = workspace or Workspace(), RunFolder(out), config.components.algorithm
    hosts.run_on_all(lambda: folder.check_destination(config, data_folders(config.data, dataset)))
    with sole_writer(out):
        data = hosts.run_on_all(lambda: workspace.split(config, dataset))
        hosts.check_same(lambda: common_to_hosts(config, data))
        show_data(data.dataset, data.split, data.warnings)
        start = folder.check_resumable(config, data.facts)
        _announce(config, start)
        prepared = workspace.prepare(data, config, folder, start)
        (outcome,) = fit_runs(prepared, [Run(config, folder, log)], spec.name)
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
