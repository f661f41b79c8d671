"""Which trials of a sweep keep their weights. All keep their settings, curves and scores."""

import contextlib
from collections.abc import Iterable

from idag_bench.output.locking import BusyError, sole_writer
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.selection import select_runs
from idag_bench.studies.sweeps.trials import DiwaAverage, SweepTrial, group_by


class WeightRetention:
    """Applies the sweep's `keep_weights` to the cells that some given trials belong to."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder, description = folder, folder.description()
        self._keeps_all = description["keep_weights"] == "all"
        self._rules = [description["selection"], *description["earlier_selections"]]
        self._draws = group_by(folder.trained(), lambda trial: trial.cell)
        self._domainbed = folder.description()["domainbed"]
        self._averages = group_by(folder.averages(), lambda average: average.members[0].cell)

    def pending_averages(self, trials: Iterable[SweepTrial]) -> list[DiwaAverage]:
        """Lists the averages of these trials' cells that have yet to be made."""
        cells = dict.fromkeys(trial.cell for trial in trials)
        averages = (average for cell in cells for average in self._averages.get(cell, ()))
        return [average for average in averages if not self._folder.is_done(average)]

    def _partition(self, trials: Iterable[SweepTrial]) -> tuple[list[SweepTrial], list[SweepTrial]]:
        """Returns the trials whose weights are needed, and those whose weights may be deleted.

        A draw of an unfinished cell is neither, since it may yet be selected. Nor is one that an
        earlier rule selected, since it may be in use. A pending average needs every draw.
        """
        needed, unneeded = [], []
        for draws in (self._draws[cell] for cell in dict.fromkeys(t.cell for t in trials)):
            if self._keeps_all:
                needed += draws
            elif pending := self.pending_averages(draws):
                needed += pending[0].members
            elif all(map(self._folder.is_done, draws)):
                runs = [(trial, self._folder.result(trial)) for trial in draws]
                by_rule = [
                    [s.trial for s in select_runs(rule, runs, self._domainbed).values()]
                    for rule in self._rules
                ]
                needed += by_rule[0]
                unneeded += [t for t in draws if by_rule[0] and [t] not in by_rule]
        return needed, unneeded

    def to_retrain(self, trials: Iterable[SweepTrial]) -> set[str]:
        """Returns the folders of finished trials whose weights were deleted, and are now needed."""
        return {t.folder for t in self._partition(trials)[0] if self._folder.lost_weights(t)}

    def delete_unneeded(self, trials: Iterable[SweepTrial]) -> None:
        for run in map(self._folder.run, self._partition(trials)[1]):
            with contextlib.suppress(BusyError), sole_writer(run.path):
                run.drop_weights()
