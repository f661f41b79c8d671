"""DiWA (Rame and others, 2022): one model from the mean of the weights of a seed's draws."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from idag_bench.output.console import say
from idag_bench.runs.checks import trained_inputs
from idag_bench.runs.data import InputSettings, RunData
from idag_bench.runs.preparing import Workspace
from idag_bench.runs.scoring import Scorer, selection_value
from idag_bench.runs.train import Run, begin, finish
from idag_bench.settings.components import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.parsing import differences, flatten, setting_types
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.selection import validation_scores
from idag_bench.studies.sweeps.trials import DataReader, DiwaAverage, Job, SweepTrial, group_by
from idag_data.errors import InputError, listed
from idag_data.options import Options
from idag_jax import Algorithm, Classification, FitResult, Regression, State
from idag_jax.training.averaging import Averager
from idag_jax.training.pixels import unpack_pixels
from idag_jax.training.sharding import Layout

_AFFECT_INITIALIZATION = {
    *setting_types(Options),
    *("data", "train_domains", "validation_share"),
    *("algorithm", "backbone", "frozen", "model.weights"),
}


def _averaged_fields(state: State) -> dict[str, Any]:
    return {"params": state.params, "model_state": state.model_state, "extra": state.extra}


def _cannot_average(method: str, why: str, changes: str) -> InputError:
    return InputError(
        f"DiWA averages draws that start from the same weights, but those of {method} {why}: from "
        f"one to another, {changes}. Search other settings, or leave out --diwa."
    )


def _check_settings(method: str, configs: Sequence[RunConfig]) -> None:
    """Checks that the draws of one cell agree in the settings that decide their data and start."""
    first, *others = (flatten(config.tables()) for config in configs)
    for other in others:
        if changes := differences(first, other, {*first, *other} - _AFFECT_INITIALIZATION):
            raise _cannot_average(method, "differ in their data or their initial weights", changes)


def _initial_weights(model: ModelSettings, data: RunData) -> tuple[Any, Any]:
    """Returns the initial weights, with none pretrained, and the shapes of what is averaged."""
    key, classes = jax.random.key(0), data.dataset.classes
    rows = data.settings.data.batch_size, len(data.split.train)
    y = np.zeros(rows, np.int32 if classes else np.float32)
    batch = {"x": trained_inputs(model, data.encoding).zeros(*rows), "y": y}
    init = model.build(Classification(len(classes)) if len(classes) > 1 else Regression()).init
    leaves = jax.tree.leaves_with_path(_averaged_fields(jax.eval_shape(init, key, batch)))
    shapes = [(path, leaf.shape) for path, leaf in leaves]
    return jax.device_get(jax.jit(lambda batch: init(key, batch).params)(batch)), shapes


def _network(config: RunConfig) -> ModelSettings:
    """Returns the model's settings, less those that cannot affect its initial weights."""
    model = ModelSettings.of(config).without_hyper()
    backbone = model.backbone
    if "backbone" not in config.components.plugins:
        backbone = replace(backbone, config=replace(backbone.config, dropout=0.0))
    return replace(model, backbone=backbone, optimizer=type(model.optimizer)())


def _check_networks(method: str, jobs: Sequence[Job], read: DataReader) -> None:
    """Initialises each distinct network among a method's draws, and checks that they are equal."""
    networks = {_network(job.config): job.config for job in reversed(jobs)}
    first = networks.pop(_network(jobs[0].config))
    if not networks:
        return
    no_views = replace(first, views=())  # Learned views may not exist yet.
    data = RunData(InputSettings.of(no_views), read.for_job(jobs[0]))
    settings, (weights, shapes) = flatten(first.tables()), _initial_weights(_network(first), data)
    numeric = {*ModelSettings.of(first).hyper(), "dropout"}
    harmless = [key for key in settings if key.rpartition(".")[2] in numeric]
    for network, config in networks.items():
        other_weights, other_shapes = _initial_weights(network, data)
        changes = differences(settings, flatten(config.tables()), harmless)
        if other_shapes != shapes:
            raise _cannot_average(method, "differ in shape", changes)
        if not jax.tree.all(jax.tree.map(np.array_equal, weights, other_weights)):
            raise _cannot_average(method, "differ in their initial weights", changes)


def plan_averages(
    requested: Sequence[str], jobs: list[Job], read: DataReader, folder: SweepFolder
) -> dict[str, list[str]]:
    """Returns the kinds of average to make, by method, and checks that the draws can be averaged.

    Kinds that the sweep was asked for earlier are included.
    """
    earlier, stored, kinds = folder.description()["diwa"], folder.trained(), {}
    jobs = [j for j in jobs if j.trial.left_out is None and not j.config.components.solver]
    for method, draws in group_by(jobs, lambda job: job.trial.method).items():
        wanted = list(dict.fromkeys([*earlier.get(method, ()), *requested]))
        if not (wanted and (last_draw := max(job.trial.draw for job in draws))):
            continue
        most = max((trial.draw for trial in stored if trial.method == method), default=0)
        if most > last_draw and method not in earlier:
            raise InputError(f"--diwa averages all of this sweep's draws: give --draws {most + 1}.")
        if "greedy" in wanted and not draws[0].config.validation_share:
            raise InputError("--diwa greedy needs validation examples: raise validation_share.")
        for cell in group_by(draws, lambda job: job.trial.cell).values():
            _check_settings(method, [job.config for job in cell])
        _check_networks(method, draws, read)
        kinds[method] = wanted
    if requested and not kinds:
        say("Warning: --diwa adds no row, as it needs 2 draws of a method that takes steps.")
    return kinds


@dataclass(frozen=True)
class StateSum:
    """The running sum of some draws' states, so that only one draw is in memory at a time.

    Floats are summed in float64. Counters and flags are those of the first draw.
    """

    draws: tuple[int, ...] = ()
    sums: Any = None

    def plus(self, draw: int, state: State) -> "StateSum":
        def add(new: Any, old: Any = None) -> Any:
            if not jnp.issubdtype(new.dtype, jnp.floating):
                return new if old is None else old
            return np.asarray(new, np.float64) + (0 if old is None else old)

        sums = jax.tree.map(add, _averaged_fields(state), *([self.sums] if self.draws else []))
        return StateSum((*self.draws, draw), sums)

    def mean(self, like: State) -> State:
        def divide(total: Any, leaf: Any) -> Any:
            is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
            return np.asarray(total / len(self.draws) if is_float else total, leaf.dtype)

        return like.replace(**jax.tree.map(divide, self.sums, _averaged_fields(like)))


def sum_draws(
    draws: Sequence[int], load: Callable[[int], State], score: Callable[[StateSum], float] | None
) -> StateSum:
    """Adds the draws' states in turn. Given a `score`, it skips any draw that would lower it."""
    total, best = StateSum(), -np.inf
    for draw in draws:
        candidate = total.plus(draw, load(draw))
        value = score(candidate) if score else best
        if value >= best or not total.draws:
            total, best = candidate, max(best, value)
    return total


def _best_first(folder: SweepFolder, trials: Sequence[SweepTrial]) -> list[SweepTrial]:
    """Ranks draws by training-domain validation, and leaves out those that diverged."""
    merits = {}
    for trial in trials:
        if result := folder.result(trial):
            value = selection_value(
                validation_scores(result["scores"], result), result["select_by"]
            )
            merits[trial.draw] = np.nan_to_num(value, nan=-np.inf)
    return sorted((t for t in trials if t.draw in merits), key=lambda t: -merits[t.draw])


def _validate(scorer: Scorer, state: State) -> float:
    """Records a state's validation scores in the run's folder, and returns its selection score."""
    config = replace(scorer.config, selection="validation", track_test=False)
    scorer = replace(scorer, config=config)
    scorer.folder.append(record := scorer.validation_record(state))
    return scorer.selection_score(record)


def write_average(
    workspace: Workspace, data: RunData, folder: SweepFolder, average: DiwaAverage, job: Job
) -> None:
    """Makes an average's run folder. `job` is one of its draws, and `data` is that job's split."""
    members = {trial.draw: trial for trial in _best_first(folder, average.members)}
    config = replace(job.config, steps=average.steps, swad=False, average_from=0, tensorboard=False)
    run = folder.run(average)
    run.drop_weights()
    prepared = workspace.prepare(data, config, run, 0)
    (scorer,) = begin(prepared, [Run(config, run)], {"diwa": average.kind})
    encoded, algorithm = prepared.encoded, cast(Algorithm, prepared.model)

    like = algorithm.init(jax.random.key(config.seed), unpack_pixels(next(encoded.batches(0))))
    numbers = ModelSettings.of(config).hyper().items()
    hyper = {name: np.asarray(value, like.hyper[name].dtype) for name, value in numbers}
    like = like.replace(hyper=like.hyper | hyper, step=np.int32(average.steps))
    full_pass = encoded.full_pass if algorithm.refitting else None
    averager = Averager(algorithm, Layout(), functools.partial(encoded.batches, 0), full_pass)

    def load(draw: int) -> State:
        return folder.run(members[draw]).model(like.replace(opt_state=None, hyper={}))

    def model(total: StateSum) -> State:
        state = total.mean(like)
        if len(total.draws) == 1:  # One draw's statistics need no refitting.
            return averager.layout.replicate(state)
        return averager.model(state, state.params)

    score = (lambda total: _validate(scorer, model(total))) if average.kind == "greedy" else None
    total = sum_draws(list(members), load, score)
    state, draws = model(total), sorted(total.draws)
    run.forget_records()  # They are of the averages that the greedy search tried.
    _validate(scorer, state)
    run.checkpoints.save_as_only(state.replace(opt_state=None))
    summary = f"The model is the mean of the weights of draw {listed(draws)}."
    report = {"kind": average.kind, "draws": draws, "among": average.among, "summary": summary}
    finish(data, scorer, FitResult(state, state, []), {"selection": "diwa", "diwa": report})
