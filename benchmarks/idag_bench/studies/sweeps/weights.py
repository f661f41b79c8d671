"""Which trials of a sweep keep their weights. All keep their settings, curves and scores."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable

from idag_bench.output.locking import BusyError, sole_writer
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.selection import choose_runs
from idag_bench.studies.sweeps.study import Average, Trial


class Keeper:
    """Applies the sweep's `keep_weights` among the draws of one method, domain and seed."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder, description = folder, folder.description()
        self._rule, self._keeps_all = description["selection"], description["keep_weights"] == "all"
        self._earlier_rules = description["earlier_selections"]
        self._draws, self._averages = defaultdict(list), defaultdict(list)
        for trial in folder.trained():
            self._draws[trial.cell].append(trial)
        for average in folder.averages():
            self._averages[average.members[0].cell].append(average)

    def averages_due(self, trials: Iterable[Trial]) -> list[Average]:
        """Gives the averages that these trials belong to, and that have yet to be made."""
        cells = dict.fromkeys(trial.cell for trial in trials)
        return [a for cell in cells for a in self._averages[cell] if not self._folder.is_done(a)]

    def _split(self, trials: Iterable[Trial]) -> tuple[list[Trial], list[Trial]]:
        """Gives the wanted and the unwanted, of the trials that compete with these.

        Until all the draws are done, any may yet be selected. An average needs them all.
        """
        wanted, unwanted = [], []
        for draws in map(self._draws.__getitem__, dict.fromkeys(trial.cell for trial in trials)):
            if self._keeps_all:
                wanted += draws
            elif due := self.averages_due(draws):
                wanted += due[0].members
            elif all(map(self._folder.is_done, draws)):
                runs = [(trial, self._folder.result(trial)) for trial in draws]
                chosen = [choice.trial for choice in choose_runs(self._rule, runs).values()]
                wanted += chosen
                spared = list(chosen)  # What an earlier rule chose may be in use.
                for rule in self._earlier_rules:
                    spared += [choice.trial for choice in choose_runs(rule, runs).values()]
                unwanted += [trial for trial in draws if chosen and trial not in spared]
        return wanted, unwanted

    def lacking(self, trials: Iterable[Trial]) -> set[str]:
        """Gives the folders of finished trials whose weights were dropped, and are now wanted."""
        return {
            trial.folder
            for trial in self._split(trials)[0]
            if self._folder.result(trial) and not self._folder.has_weights(trial)
        }

    def drop_unwanted(self, trials: Iterable[Trial]) -> None:
        for trial in [] if self._keeps_all else self._split(trials)[1]:
            run = self._folder.run(trial)
            with contextlib.suppress(BusyError), sole_writer(run.path):
                run.drop_weights()
