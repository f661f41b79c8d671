"""Runs the trials of a sweep that are still missing."""

import contextlib
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from idag_bench.output.console import say
from idag_bench.output.destinations import SWEEP, check_folder
from idag_bench.output.locking import BusyError, sole_writer
from idag_bench.runs.data import InputSettings, RunData
from idag_bench.runs.preparing import Prepared, Workspace
from idag_bench.runs.sources import data_folders
from idag_bench.runs.train import Log, Run, fit_runs
from idag_bench.runs.views.choices import domains_seen
from idag_bench.runs.views.learning import learn_views, views_config
from idag_bench.settings.config import LoopSettings
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.view_names import LEARNED
from idag_bench.studies.sweeps import diwa, parallel
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.networks import with_one_network
from idag_bench.studies.sweeps.protocol import check_protocol
from idag_bench.studies.sweeps.study import Study
from idag_bench.studies.sweeps.trials import (
    DataReader,
    DiwaAverage,
    Job,
    SweepTrial,
    group_by,
    plan_jobs,
    slug,
)
from idag_bench.studies.sweeps.weights import WeightRetention
from idag_data.dataset import Dataset, without_views
from idag_data.errors import InputError, choose, listed
from idag_data.sources.checks import dataset_warnings, fingerprint
from idag_data.sources.digit_sets import DIGIT_SETS
from idag_jax import Algorithm, NonFiniteError
from idag_jax.training import signals
from idag_jax.training.sharding import using_devices

_LOGGED_FIELDS = ("method", "test_domain", "seed", "draw", "left_out")


def _batches(jobs: list[Job]) -> list[list[Job]]:
    """Groups jobs that could share a compiled program, in an order that reads each split once."""

    def program(job: Job) -> Any:
        config = job.config
        return ModelSettings.of(config).without_hyper(), config.only(LoopSettings), config.valley

    batches, by_seed = [], sorted(jobs, key=lambda job: job.trial.seed)
    for same_data in group_by(by_seed, lambda job: InputSettings.of(job.config)).values():
        for group in group_by(same_data, program).values():
            size = parallel.max_vmapped_trials(group[0].config)
            batches += [group[start : start + size] for start in range(0, len(group), size)]
    return batches


class _Worker:
    """Trains jobs on one group of devices, and keeps what it has read and compiled."""

    def __init__(self, study: Study, folder: SweepFolder, batching: str, log: Log | None) -> None:
        self.study, self.folder, self.batching, self.log = study, folder, batching, log
        self.read, self.workspace = DataReader(folder.path), Workspace()
        self._vmap_is_faster: dict[Algorithm, bool] = {}
        self._learned: set[Path] = set()

    def _learned_views(self, job: Job, dataset: Dataset) -> str:
        """Returns the folder of CycleGANs that never saw the job's test or left-out domain."""
        trial, seed = job.trial, job.config.seed if job.config.data in DIGIT_SETS else 0
        unseen = [name for name in (trial.test_domain, trial.left_out) if name is not None]
        path = self.folder.path / "views" / "-".join([*map(slug, unseen), "unseen", str(seed)])
        if path not in self._learned:
            seen = [name for name in dataset.domains if name not in unseen]
            settings = self.study.cyclegan | {"seed": seed}
            learn_views(settings, dataset, trial.test_domain, seen, path, wait=True)
            self._learned.add(path)
        return str(path)

    def split(self, job: Job) -> RunData:
        """Reads and splits a job's data, and learns any views that it needs."""
        dataset = self.read.for_job(job)
        if job.trial.left_out is not None:
            # A run that only serves selection must not meet the table's test domain in a view.
            domains = without_views(dataset.domains, job.trial.test_domain)
            dataset = replace(dataset, domains=domains)
        views = (self._learned_views(job, dataset) if v == LEARNED else v for v in job.config.views)
        return self.workspace.split(replace(job.config, views=tuple(views)), dataset)

    def _uses_vmap(self, prepared: Prepared, count: int) -> bool:
        model = prepared.model
        if count == 1 or self.batching != "auto" or not isinstance(model, Algorithm):
            return self.batching == "on"
        if model not in self._vmap_is_faster:
            batch = next(prepared.encoded.batches(0))
            self._vmap_is_faster[model] = parallel.vmap_is_faster(model, batch, count)
        return self._vmap_is_faster[model]

    def _run(self, job: Job) -> Run:
        log, names = self.log, {key: getattr(job.trial, key) for key in _LOGGED_FIELDS}
        labelled_log = (lambda record: log(names | record)) if log else None
        return Run(job.config, self.folder.run(job.trial), labelled_log)

    def _fit(self, prepared: Prepared, group: list[tuple[SweepTrial, Run]]) -> None:
        began, (trials, runs) = time.perf_counter(), zip(*group, strict=True)
        outcomes = fit_runs(prepared, runs, trials[0].title, lines=0)
        seconds = (time.perf_counter() - began) / len(runs)
        for trial, outcome in zip(trials, outcomes, strict=True):
            diverged = str(outcome) if isinstance(outcome, NonFiniteError) else None
            self.folder.record_outcome(trial, seconds, diverged)
            if diverged:
                say(f"Draw {trial.draw} diverged. {diverged}")

    def train(self, jobs: list[Job], is_due: Callable[[SweepTrial], bool]) -> None:
        """Trains those jobs of a batch that are due, and that no other process is training."""
        data, by_start = self.split(jobs[0]), defaultdict(list)
        with contextlib.ExitStack() as locks:
            for job in jobs:
                run = self._run(job)
                try:
                    locks.enter_context(sole_writer(run.folder.path))
                except BusyError:
                    say(f"Another process is training {job.trial.folder}.")
                    continue
                if is_due(job.trial):
                    start = run.folder.check_resumable(job.config, data.facts)
                    by_start[start].append((job.trial, run))
            for start, group in by_start.items():
                _, run = group[0]
                prepared = self.workspace.prepare(data, run.config, run.folder, start)
                size = len(group) if self._uses_vmap(prepared, len(group)) else 1
                for first in range(0, len(group), size):
                    self._fit(prepared, group[first : first + size])

    def average(self, average: DiwaAverage, job: Job) -> None:
        """Makes an average if its draws, of which `job` is one, are ready and it is not locked."""
        folder, members = self.folder, average.members
        if not all(map(folder.is_done, members)) or any(map(folder.lost_weights, members)):
            return
        with contextlib.suppress(BusyError), sole_writer(folder.run(average).path):
            if not folder.is_done(average):
                say(f"Averaging: {average.title}")
                began = time.perf_counter()
                diwa.write_average(self.workspace, self.split(job), folder, average, job)
                folder.record_outcome(average, time.perf_counter() - began, None)


def _check_views(jobs: list[Job]) -> None:
    """Refuses a folder of learned views that saw a domain which the sweep holds out."""
    for views, group in group_by(jobs, lambda job: job.config.views).items():
        seen = domains_seen([view for view in views if view != LEARNED]) or []
        held_out = (name for job in group for name in (job.trial.test_domain, job.trial.left_out))
        if leaked := [name for name in held_out if name in seen]:
            raise InputError(
                f"These views saw {leaked[0]}, which this sweep holds out. With --views {LEARNED}, "
                "it learns views for each held-out domain."
            )


def _register_jobs(worker: _Worker, keep_weights: str | None) -> list[Job]:
    """Plans the study's jobs, checks them for mistakes, and only then adds them to `sweep.json`."""
    study, folder, read = worker.study, worker.folder, worker.read
    check_folder(folder.path, "sweep", SWEEP)
    remembered = {"selection": folder.description().get("selection", "validation")}
    protocol = {"domainbed": folder.description()["domainbed"]} if folder.manifest.exists() else {}
    study = replace(study, sweep=remembered | study.sweep | protocol)
    study, facts = with_one_network(study, read, folder)
    if not (jobs := list(plan_jobs(study, read))):
        raise InputError("Every domain trains, so there is none to hold out.")
    views_config(study.cyclegan)
    _check_views(jobs)
    for first, *_ in group_by(jobs, lambda job: job.trial.method).values():
        if LEARNED not in first.config.views:  # A mistake in any method shows before training.
            worker.split(first)
    dataset = read.for_job(jobs[0]._replace(settings=jobs[0].settings | {"seed": 0}))
    check_folder(folder.path, "sweep", SWEEP, data=data_folders(jobs[0].config.data, dataset))
    for warning in dataset_warnings(dataset):
        say(f"Warning: {warning}")
    facts |= {
        "data": jobs[0].config.data,
        "data_fingerprint": fingerprint(dataset),
        "selection": study.config.selection,
        "domainbed": study.config.domainbed,
        "keep_weights": keep_weights,
        "diwa": diwa.plan_averages(study.config.diwa, jobs, read, folder),
    }
    check_protocol(folder, study, read, [job.trial for job in jobs])
    folder.add([(job.trial, job.config) for job in jobs], facts)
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
    """Trains what the sweep in `out` lacks of a study. `idag_bench.sweep` describes the options."""
    keep_weights = keep_weights and choose(keep_weights, ("selected", "all"), "keep_weights")
    folder, groups = SweepFolder(out), parallel.device_groups(devices_per_trial)
    workers = [_Worker(study, folder, batching, log) for _ in groups]
    with using_devices(groups[0]):
        jobs = _register_jobs(workers[0], keep_weights)
    batches, retention = _batches(jobs)[shard[0] :: shard[1]], WeightRetention(folder)
    trials = [job.trial for batch in batches for job in batch]
    first_draws = {j.trial.cell: j for j in jobs if not j.trial.draw and j.trial.left_out is None}

    def close_cells(worker: _Worker, finished: list[SweepTrial]) -> None:
        """Averages and deletes weights at once, so that few are on the disk at a time."""
        for average in retention.pending_averages(finished):
            signals.stop_if_interrupted()
            worker.average(average, first_draws[average.members[0].cell])
        retention.delete_unneeded(finished)

    def train(is_due: Callable[[SweepTrial], bool]) -> None:
        due = list(filter(None, ([job for job in batch if is_due(job.trial)] for batch in batches)))
        ends = list(itertools.accumulate(map(len, due)))
        queue = deque(zip(due, ends, strict=True))

        def work(index: int) -> None:
            while True:
                signals.stop_if_interrupted()
                try:
                    batch, end = queue.popleft()
                except IndexError:
                    return
                say(f"Runs {end - len(batch) + 1} to {end} of {ends[-1]}: {batch[0].trial.title}")
                workers[index].train(batch, is_due)
                close_cells(workers[index], [job.trial for job in batch])

        parallel.run_on_groups(groups[: len(due)], work)

    done = sum(map(folder.is_done, trials))
    say(f"{len(trials) - done:,} runs to train; {done:,} are done")
    train(lambda trial: not folder.is_done(trial))
    if again := retention.to_retrain(trials) & {trial.folder for trial in trials}:
        say(f"{len(again):,} runs to train again, as their deleted weights are now needed")
        train(lambda trial: trial.folder in again)
    with using_devices(groups[0]):
        close_cells(workers[0], trials)
    for average in retention.pending_averages(trials):
        if draws := [trial.draw for trial in average.members if folder.lost_weights(trial)]:
            say(
                f"{average.title} needs the weights of draw {listed(draws)}, which were deleted. "
                "Repeat the sweep with all its draws and shards."
            )
