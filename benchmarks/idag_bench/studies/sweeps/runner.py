"""Runs the trials of a sweep that are still missing."""

import contextlib
import dataclasses
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from idag_bench.output.console import say
from idag_bench.output.destinations import SWEEP, check_folder
from idag_bench.output.locking import BusyError, sole_writer
from idag_bench.runs.data import InputSettings, RunData
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.preparing import Prepared, Workspace
from idag_bench.runs.sources import data_folders
from idag_bench.runs.train import Log, Run, fit_runs
from idag_bench.runs.views.choices import domains_seen
from idag_bench.runs.views.learning import learn_views, views_config
from idag_bench.settings.config import LoopSettings, RunConfig
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.parsing import Settings, build_config
from idag_bench.settings.view_names import LEARNED
from idag_bench.studies.sweeps import shared_start
from idag_bench.studies.sweeps.batching import MOST_TOGETHER, faster_together, is_small
from idag_bench.studies.sweeps.devices import device_groups, side_by_side
from idag_bench.studies.sweeps.diwa import write_average
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.networks import with_one_network
from idag_bench.studies.sweeps.protocol import check_protocol
from idag_bench.studies.sweeps.study import Average, Reader, Study, SweepConfig, Trial, slug, trials
from idag_bench.studies.sweeps.weights import Keeper
from idag_data import Dataset, InputError
from idag_data.dataset import without_views
from idag_data.errors import choose, listed
from idag_data.sources.checks import fingerprint, warnings_about
from idag_data.sources.loading import DIGIT_SETS
from idag_jax import Algorithm, NonFiniteError
from idag_jax.training import signals
from idag_jax.training.sharding import only_on


class _Job(NamedTuple):
    trial: Trial
    settings: Settings
    config: RunConfig
    folder: RunFolder


def _grouped(jobs: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return list(groups.values())


def _program(config: RunConfig) -> Any:
    return ModelSettings.of(config).without_hyper(), config.only(LoopSettings), config.valley


def _units(jobs: list[_Job]) -> list[list[_Job]]:
    """Trials that could share a program, in an order that reads each split once."""
    units = []
    by_seed = sorted(jobs, key=lambda job: job.trial.seed)
    for same_data in _grouped(by_seed, lambda job: InputSettings.of(job.config)):
        for group in _grouped(same_data, lambda job: _program(job.config)):
            size = MOST_TOGETHER if is_small(group[0].config) else 1
            units += [group[start : start + size] for start in range(0, len(group), size)]
    return units


def _trial_log(log: Log, trial: Trial) -> Log:
    """Adds to each record the trial that it belongs to."""
    names = {
        key: getattr(trial, key) for key in ("method", "test_domain", "seed", "draw", "left_out")
    }
    return lambda record: log(names | record)


class _Sweep:
    """What one group of devices has read and compiled."""

    def __init__(self, study: Study, folder: SweepFolder, batching: str, log: Log | None) -> None:
        self.study, self.folder, self.batching, self.log = study, folder, batching, log
        self.read, self.workspace = Reader(folder.path), Workspace()
        self.faster: dict[Any, bool] = {}
        self.learned: set[Path] = set()

    def with_learned_views(self, job: _Job, dataset: Dataset) -> RunConfig:
        """The CycleGANs see every domain but those that this run, or its table, is scored on."""
        trial, config = job.trial, job.config
        if LEARNED not in config.views:
            return config
        seed = config.seed if config.data in DIGIT_SETS else 0
        unseen = [name for name in (trial.test_domain, trial.left_out) if name is not None]
        path = self.folder.path / "views" / "-".join([*map(slug, unseen), "unseen", str(seed)])
        if path not in self.learned:
            seen = [name for name in dataset.domains if name not in unseen]
            settings = views_config(self.study.cyclegan | {"seed": seed})
            learn_views(settings, dataset, trial.test_domain, seen, path, wait=True)
            self.learned.add(path)
        views = tuple(str(path) if view == LEARNED else view for view in config.views)
        return dataclasses.replace(config, views=views)

    def together(self, prepared: Prepared, count: int) -> bool:
        """Decides whether so many trials train in one program, or one after another."""
        algorithm = prepared.model
        if count == 1 or self.batching != "auto" or not isinstance(algorithm, Algorithm):
            return self.batching == "on"
        if algorithm not in self.faster:
            batch = next(prepared.encoded.batches(0))
            self.faster[algorithm] = faster_together(algorithm, batch, count)
        return self.faster[algorithm]

    def train(self, prepared: Prepared, jobs: list[_Job], title: str) -> None:
        began = time.perf_counter()
        runs = [
            Run(job.config, job.folder, self.log and _trial_log(self.log, job.trial))
            for job in jobs
        ]
        outcomes = fit_runs(prepared, runs, title, lines=0)
        seconds = (time.perf_counter() - began) / len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            diverged = str(outcome) if isinstance(outcome, NonFiniteError) else None
            self.folder.note(job.trial, seconds, diverged)
            if diverged:
                say(f"Draw {job.trial.draw} diverged. {diverged}")

    def run_unit(self, jobs: list[_Job], title: str, is_due: Callable[[Trial], bool]) -> None:
        dataset = self.read.for_run(jobs[0].config, jobs[0].settings)
        if jobs[0].trial.left_out is not None:
            # A run that only helps to select must not meet the table's test domain in a view.
            domains = without_views(dataset.domains, jobs[0].trial.test_domain)
            dataset = dataclasses.replace(dataset, domains=domains)
        data = self.workspace.split(self.with_learned_views(jobs[0], dataset), dataset)
        with contextlib.ExitStack() as locks:
            starts = []
            for job in jobs:
                try:
                    locks.enter_context(sole_writer(job.folder.path))
                except BusyError:
                    say(f"Another process is training {job.trial.folder}.")
                    continue
                if is_due(job.trial):
                    starts.append((job.folder.check_resumable(job.config, data.facts), job))
            for group in _grouped(starts, lambda each: each[0]):
                start, own = group[0][0], [job for _, job in group]
                prepared = self.workspace.prepare(data, own[0].config, own[0].folder, start)
                for part in [own] if self.together(prepared, len(own)) else [[job] for job in own]:
                    self.train(prepared, part, title)

    def average(self, average: Average, job: _Job) -> None:
        """Makes it, if its draws are ready and no other process is at it. `job` is one of them."""
        folder = self.folder
        if not all(map(folder.is_done, average.members)) or _dropped(folder, average):
            return
        with contextlib.suppress(BusyError), sole_writer(folder.run(average).path):
            if not folder.is_done(average):
                say(f"Averaging: {_title(average)}")
                began, dataset = time.perf_counter(), self.read.for_run(job.config, job.settings)
                data = self.workspace.split(self.with_learned_views(job, dataset), dataset)
                write_average(self.workspace, data, folder, average, job.config)
                folder.note(average, time.perf_counter() - began, None)


def _title(trial: Trial) -> str:
    return f"{trial.method}, {trial.test_domain} held out, seed {trial.seed}"


def _dropped(folder: SweepFolder, average: Average) -> list[int]:
    return [t.draw for t in average.members if folder.result(t) and not folder.has_weights(t)]


def _checked_diwa(sweep: _Sweep, jobs: list[_Job]) -> dict[str, list[str]]:
    """Gives the kinds of average by method. A sweep remembers those that it has been asked for."""
    folder, asked = sweep.folder, build_config(sweep.study.sweep, SweepConfig).diwa
    is_new, kinds = not folder.manifest.exists(), {}
    before, stored = ({}, []) if is_new else (folder.description()["diwa"], folder.trained())
    for own in _grouped((j for j in jobs if j.trial.left_out is None), lambda j: j.trial.method):
        first, method, last_draw = own[0], own[0].trial.method, max(j.trial.draw for j in own)
        wanted = list(dict.fromkeys([*before.get(method, ()), *asked]))
        if not (wanted and last_draw) or first.config.components.solver:
            continue
        most = max((trial.draw for trial in stored if trial.method == method), default=0)
        if most > last_draw and method not in before:
            raise InputError(f"--diwa averages all of this sweep's draws: give --draws {most + 1}.")
        for cell in _grouped(own, lambda job: job.trial.cell):
            shared_start.check_settings(method, wanted, [job.config for job in cell])
        plain = dataclasses.replace(first.config, views=())  # Learned ones may not exist yet.
        data = RunData(InputSettings.of(plain), sweep.read.for_run(first.config, first.settings))
        shared_start.check_networks(method, [job.config for job in own], data)
        kinds[method] = wanted
    if asked and not kinds:
        say("Warning: --diwa adds no row, as it needs 2 draws of a method that takes steps.")
    return kinds


def _check_views(job: _Job) -> None:
    """Each domain is held out in turn, so a folder of learned views soon meets one that it saw."""
    seen = domains_seen([view for view in job.config.views if view != LEARNED]) or []
    if leaked := [name for name in (job.trial.test_domain, job.trial.left_out) if name in seen]:
        raise InputError(
            f"These views saw {leaked[0]}, which this sweep holds out. With --views {LEARNED}, it "
            "learns views for each held-out domain."
        )


def _checked_jobs(sweep: _Sweep, keep_weights: str | None) -> list[_Job]:
    """Lists the study's jobs, looks for mistakes in them, and only then writes them down."""
    study, folder = sweep.study, sweep.folder
    check_folder(folder.path, "sweep", SWEEP)
    if folder.manifest.exists():
        remembered = {"selection": folder.description()["selection"]}
        study = dataclasses.replace(study, sweep=remembered | study.sweep)
    study, networks = with_one_network(study, sweep.read, folder)
    jobs = [_Job(*each, folder.run(each[0])) for each in trials(study, sweep.read)]
    if not jobs:
        raise InputError("Every domain trains, so there is none to hold out.")
    views_config(study.cyclegan)
    for same in _grouped(
        jobs, lambda job: (job.config.views, job.trial.test_domain, job.trial.left_out)
    ):
        _check_views(same[0])
    for first, *_ in _grouped(jobs, lambda job: job.trial.method):
        if LEARNED not in first.config.views:  # A mistake in any method shows before training.
            sweep.workspace.split(first.config, sweep.read.for_run(first.config, first.settings))
    dataset = sweep.read.for_run(jobs[0].config, jobs[0].settings | {"seed": 0})
    check_folder(folder.path, "sweep", SWEEP, data=data_folders(jobs[0].config.data, dataset))
    for warning in warnings_about(dataset):
        say(f"Warning: {warning}")
    facts: dict[str, Any] = {
        "data": jobs[0].config.data,
        "data_fingerprint": fingerprint(dataset),
        "selection": build_config(study.sweep, SweepConfig).selection,
        "keep_weights": keep_weights,
        **networks,
    }
    if diwa := _checked_diwa(sweep, jobs):
        facts["diwa"] = diwa
    check_protocol(folder, study, sweep.read, [job.trial for job in jobs])
    folder.begin([(job.trial, job.config) for job in jobs], facts)
    return jobs


def run_sweep(
    study: Study,
    out: Path,
    shard: tuple[int, int] = (0, 1),
    batching: str = "auto",
    keep_weights: str | None = None,
    devices_per_trial: int = 1,
    log: Log | None = None,
) -> None:
    keep_weights = keep_weights and choose(keep_weights, ("selected", "all"), "keep_weights")
    folder, groups = SweepFolder(out), device_groups(devices_per_trial)
    sweeps = [_Sweep(study, folder, batching, log) for _ in groups]
    with only_on(groups[0]):
        jobs = _checked_jobs(sweeps[0], keep_weights)
    own = _units(jobs)[shard[0] :: shard[1]]
    own_trials, keeper = [job.trial for unit in own for job in unit], Keeper(folder)
    first_draws = {j.trial.cell: j for j in jobs if not j.trial.draw and j.trial.left_out is None}

    def settle(sweep: _Sweep, done: list[Trial]) -> None:
        """Averages as soon as it can, so that few draws' weights are on the disk at once."""
        for average in keeper.averages_due(done):
            signals.stop_if_relayed()
            sweep.average(average, first_draws[average.members[0].cell])
        keeper.drop_unwanted(done)

    def train(is_due: Callable[[Trial], bool]) -> None:
        units = list(filter(None, ([job for job in unit if is_due(job.trial)] for unit in own)))
        ends = list(itertools.accumulate(map(len, units)))
        waiting = deque(zip(units, ends, strict=True))

        def work(index: int) -> None:
            while True:
                signals.stop_if_relayed()
                try:
                    unit, end = waiting.popleft()
                except IndexError:
                    return
                title = _title(unit[0].trial)
                say(f"Runs {end - len(unit) + 1} to {end} of {ends[-1]}: {title}")
                sweeps[index].run_unit(unit, title, is_due)
                settle(sweeps[index], [job.trial for job in unit])

        side_by_side(groups[: len(units)], work)

    done = sum(map(folder.is_done, own_trials))
    say(f"{len(own_trials) - done:,} runs to train; {done:,} are done")
    train(lambda trial: not folder.is_done(trial))
    if lacking := keeper.lacking(own_trials) & {trial.folder for trial in own_trials}:
        say(f"{len(lacking):,} runs to train again, as their weights are now wanted")
        train(lambda trial: trial.folder in lacking)
    with only_on(groups[0]):
        settle(sweeps[0], own_trials)
    for average in keeper.averages_due(own_trials):
        if draws := _dropped(folder, average):
            say(
                f"{_title(average)} waits for the weights of draw {listed(draws)}, which "
                "were dropped. Repeat the sweep with all its draws and shards."
            )
