"""The files of a sweep. docs/formats.md describes them."""

import dataclasses
from pathlib import Path
from typing import Any

from idag_bench.output.files import write_json
from idag_bench.output.locking import sole_writer
from idag_bench.runs.folder import RunFolder
from idag_bench.settings.components import RunConfig
from idag_bench.studies.sweeps.trials import DiwaAverage, SweepTrial, group_by
from idag_data import InputError
from idag_data.versioned import read_versioned

FORMAT_VERSION = 1

Result = dict[str, Any]
Results = list[tuple[SweepTrial, Result | None]]
"""Trials, each with its `result.json`, or None if it has not finished."""


class SweepFolder:
    """Reads and writes one sweep.

    `sweep.json` lists every trial ever asked for, so that a report can name the missing ones.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = self.path / "sweep.json"

    def description(self) -> dict[str, Any]:
        """Returns the contents of `sweep.json`, or those of an empty sweep if there is none."""
        defaults: dict[str, Any] = {"diwa": {}, "earlier_selections": [], "bottlenecks": {}}
        defaults["domainbed"] = False
        if not self.manifest.exists():
            return defaults | {"keep_weights": "selected", "shared_bottlenecks": {}, "trials": []}
        stored = read_versioned(self.manifest, FORMAT_VERSION, "trials", "a sweep")
        return defaults | {"keep_weights": "all"} | stored  # Older sweeps kept every weight.

    def trained(self) -> list[SweepTrial]:
        """Lists the trials that train, which leaves out DiWA's averages."""
        return [SweepTrial(**fields) for fields in self.description()["trials"]]

    def averages(self) -> list[DiwaAverage]:
        kinds = self.description()["diwa"]
        draws = (t for t in self.trained() if t.method in kinds and t.left_out is None)
        cells = group_by(draws, lambda trial: trial.cell).items()
        return [DiwaAverage.of(members, kind) for cell, members in cells for kind in kinds[cell[0]]]

    def trials(self) -> list[SweepTrial]:
        """Lists all trials. A method's averages follow the last of its trained trials."""
        trained = self.trained()
        ends = {trial.method: index for index, trial in enumerate(trained)}
        placed = [*enumerate(trained), *((ends[a.members[0].method], a) for a in self.averages())]
        return [trial for _, trial in sorted(placed, key=lambda pair: pair[0])]

    def run(self, trial: SweepTrial) -> RunFolder:
        return RunFolder(self.path / trial.folder)

    def result(self, trial: SweepTrial) -> Result | None:
        """Returns a trial's result once it has all its steps or, for an average, all its draws."""
        result = self.run(trial).result()
        if isinstance(trial, DiwaAverage):
            return result if result and result["diwa"]["among"] == trial.among else None
        return result if result and result["last"]["step"] == trial.steps else None

    def results(self) -> Results:
        return [(trial, self.result(trial)) for trial in self.trials()]

    def outcome(self, trial: SweepTrial) -> dict[str, Any]:
        """Returns the `seconds` that a trial has taken, and the reason if it `diverged`."""
        if not (path := self.path / trial.folder / "trial.json").exists():
            return {"seconds": 0.0, "diverged": None}
        return read_versioned(path, FORMAT_VERSION, "seconds", "a sweep's run")

    def record_outcome(self, trial: SweepTrial, seconds: float, diverged: str | None) -> None:
        outcome = {"seconds": self.outcome(trial)["seconds"] + seconds, "diverged": diverged}
        path = self.path / trial.folder / "trial.json"
        write_json(path, {"format_version": FORMAT_VERSION, **outcome})

    def has_diverged(self, trial: SweepTrial) -> bool:
        return bool(self.outcome(trial)["diverged"])

    def has_weights(self, trial: SweepTrial) -> bool:
        run = self.run(trial)
        return trial.steps in run.checkpoints.steps() and bool(run.models().steps())

    def lost_weights(self, trial: SweepTrial) -> bool:
        """Says whether a trial has finished and its weights were deleted."""
        return bool(self.result(trial)) and not self.has_weights(trial)

    def has_begun(self, trial: SweepTrial) -> bool:
        """Says whether a trial has a checkpoint or a result, or has diverged."""
        run = self.run(trial)
        return bool(run.result() or run.checkpoints.steps() or self.has_diverged(trial))

    def is_done(self, trial: SweepTrial) -> bool:
        """Says whether a trial has its result or, having diverged, will never have one."""
        members = trial.members if isinstance(trial, DiwaAverage) else [trial]
        return bool(self.result(trial)) or all(map(self.has_diverged, members))

    def check_unchanged(self, trial: SweepTrial, config: RunConfig, resuming: bool = True) -> None:
        """Checks that a trial began with these settings and, if `resuming`, can go on with them."""
        run = self.run(trial)
        result, changes = run.result(), run.changes(config)
        reached = max(run.checkpoints.steps(), default=result["last"]["step"] if result else 0)
        if resuming and reached > config.steps:
            changes = f"it has reached step {reached}, past --steps {config.steps}"
        if changes:
            raise InputError(
                f"{self.path} holds a sweep with other settings. In {trial.folder}, {changes}. "
                "Repeat its settings to resume or extend it, or choose another --out."
            )

    def add(self, planned: list[tuple[SweepTrial, RunConfig]], facts: dict[str, Any]) -> None:
        """Adds trials to `sweep.json`, and merges `facts` into it.

        More draws, seeds, methods or steps may extend a sweep. Any other change is refused.
        """
        with sole_writer(self.path, wait=True):
            stored, trials = self.description(), {trial.folder: trial for trial in self.trained()}
            previous = facts | stored
            if previous["data_fingerprint"] != facts["data_fingerprint"]:
                raise InputError(f"{self.path} holds a sweep on other data. Choose another --out.")
            for trial, config in planned:
                if self.has_begun(trial):
                    self.check_unchanged(trial, config)
                trials[trial.folder] = trial
            rules = {*stored["earlier_selections"], previous["selection"]} - {facts["selection"]}
            merged = {key: stored[key] | facts.get(key, {}) for key in ("bottlenecks", "diwa")} | {
                "keep_weights": facts["keep_weights"] or stored["keep_weights"],
                "earlier_selections": sorted(rules),
                "trials": list(map(dataclasses.asdict, trials.values())),
            }
            write_json(self.manifest, {"format_version": FORMAT_VERSION, **facts, **merged})
