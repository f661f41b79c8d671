"""The files of a sweep. docs/formats.md describes them."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

from idag_bench.output.files import write_json
from idag_bench.output.locking import sole_writer
from idag_bench.runs.folder import RunFolder
from idag_bench.settings.config import RunConfig
from idag_bench.studies.sweeps.study import Average, Trial
from idag_data import InputError
from idag_data.versioned import read_versioned

FORMAT_VERSION = 1


class SweepFolder:
    """`sweep.json` lists every trial ever asked for, so that a report can name the missing."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = self.path / "sweep.json"

    def description(self) -> dict[str, Any]:
        stored = read_versioned(self.manifest, FORMAT_VERSION, "trials", "a sweep")
        # A sweep that does not say has kept every weight.
        return {
            "keep_weights": "all",
            "diwa": {},
            "earlier_selections": [],
            "bottlenecks": {},
        } | stored

    def trained(self) -> list[Trial]:
        return [Trial(**each) for each in self.description()["trials"]]

    def averages(self) -> list[Average]:
        asked, cells = self.description()["diwa"], defaultdict(list)
        for trial in self.trained() if asked else ():
            if trial.left_out is None:
                cells[trial.cell].append(trial)
        return [
            Average.of(draws, kind)
            for (method, _, _), draws in cells.items()
            for kind in asked.get(method, ())
        ]

    def trials(self) -> list[Trial]:
        """All that gets a result. A method's averages follow the last of its own trials."""
        trained = self.trained()
        ends = {trial.method: at for at, trial in enumerate(trained)}
        placed = [*enumerate(trained), *((ends[a.members[0].method], a) for a in self.averages())]
        return [trial for _, trial in sorted(placed, key=lambda pair: pair[0])]

    def run(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / trial.folder)

    def result(self, trial: Trial) -> dict[str, Any] | None:
        """Only once it has taken all its steps. An average must be among all the draws."""
        result = self.run(trial).result()
        if isinstance(trial, Average):
            return result if result and result["diwa"]["among"] == trial.among else None
        return result if result and result["last"]["step"] == trial.steps else None

    def _outcome(self, trial: Trial) -> Path:
        return self.path / trial.folder / "trial.json"

    def outcome(self, trial: Trial) -> dict[str, Any]:
        """`seconds`, and why it `diverged` if it did."""
        if not (path := self._outcome(trial)).exists():
            return {"seconds": 0.0, "diverged": None}
        return read_versioned(path, FORMAT_VERSION, "seconds", "a sweep's run")

    def note(self, trial: Trial, seconds: float, diverged: str | None) -> None:
        outcome = {"seconds": self.outcome(trial)["seconds"] + seconds, "diverged": diverged}
        write_json(self._outcome(trial), {"format_version": FORMAT_VERSION, **outcome})

    def has_weights(self, trial: Trial) -> bool:
        run = self.run(trial)
        return trial.steps in run.checkpoints.steps() and bool(run.models().steps())

    def has_begun(self, trial: Trial) -> bool:
        """Whether it has work that other settings would not repeat."""
        run = self.run(trial)
        return bool(run.result() or run.checkpoints.steps() or self.outcome(trial)["diverged"])

    def is_done(self, trial: Trial) -> bool:
        if isinstance(trial, Average):  # There is none if every draw diverged.
            return bool(self.result(trial)) or all(
                self.outcome(each)["diverged"] for each in trial.members
            )
        return bool(self.result(trial) or self.outcome(trial)["diverged"])

    def _check(self, trial: Trial, config: RunConfig) -> None:
        run = self.run(trial)
        result = run.result()
        reached = max(run.checkpoints.steps(), default=result["last"]["step"] if result else 0)
        if not (reached or self.outcome(trial)["diverged"]):
            return
        changes = run.changes(config)
        if reached > config.steps:
            changes = f"it has reached step {reached}, past --steps {config.steps}"
        if changes:
            raise InputError(
                f"{self.path} holds a sweep with other settings. In {trial.folder}, {changes}. "
                "Repeat those to resume it, or choose another --out."
            )

    def begin(self, planned: list[tuple[Trial, RunConfig]], facts: dict[str, Any]) -> None:
        """Adds the trials. More draws, seeds, methods or steps extend a sweep; nothing else may."""
        with sole_writer(self.path, wait=True):
            known: dict[str, Trial] = {}
            keeping = "selected"
            if self.manifest.exists():
                known = {trial.folder: trial for trial in self.trained()}
                stored = self.description()
                keeping, rules = stored["keep_weights"], stored["earlier_selections"]
                facts = facts | {
                    "earlier_selections": sorted(
                        {*rules, stored["selection"]} - {facts["selection"]}
                    ),
                    "bottlenecks": stored["bottlenecks"] | facts.get("bottlenecks", {}),
                }
                if diwa := self.description()["diwa"] | facts.get("diwa", {}):
                    facts = facts | {"diwa": diwa}
                if self.description()["data_fingerprint"] != facts["data_fingerprint"]:
                    raise InputError(
                        f"{self.path} holds a sweep on other data. Choose another --out."
                    )
            for trial, config in planned:
                self._check(trial, config)
                known[trial.folder] = trial
            facts = facts | {"keep_weights": facts["keep_weights"] or keeping}
            listed = [dataclasses.asdict(each) for each in known.values()]
            write_json(self.manifest, {"format_version": FORMAT_VERSION, **facts, "trials": listed})
