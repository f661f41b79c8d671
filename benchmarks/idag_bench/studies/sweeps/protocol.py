"""Checks that new domains and seeds join a row of a sweep with the settings that it already has."""

from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.study import Study
from idag_bench.studies.sweeps.trials import DataReader, SweepTrial, rows_of
from idag_data import InputError


def check_protocol(
    folder: SweepFolder, study: Study, read: DataReader, planned: list[SweepTrial]
) -> None:
    """Refuses to extend a row with settings that would not reproduce the trials that it has."""
    stored = {trial.folder: trial for trial in folder.trained()}
    for row in rows_of(study, read) if stored else ():
        new = [trial for trial in planned if trial.method == row.name]
        begun = [t for t in stored.values() if t.method == row.name and t.left_out is None]
        begun, cells = list(filter(folder.has_begun, begun)), {trial.cell for trial in new}
        if all(stored.get(trial.folder) == trial for trial in new) and (
            all(map(folder.has_begun, new)) or any(trial.cell in cells for trial in begun)
        ):
            continue  # It only resumes, and `SweepFolder.add` checks each trial's settings.
        for trial in begun:
            if not trial.draw and trial.cell not in cells and trial.steps != new[0].steps:
                raise InputError(
                    f"In {folder.path}, {trial.method} has {trial.steps} steps for seed "
                    f"{trial.seed} with {trial.test_domain} held out, and now steps is "
                    f"{new[0].steps}. Repeat its steps, or raise them for all its domains and "
                    "seeds at once."
                )
        # One trial with the defaults, and one with drawn settings, stand for the rest.
        domains = {trial.test_domain for trial in new}
        begun.sort(key=lambda trial: trial.test_domain not in domains)
        for is_drawn in {bool(trial.draw) for trial in new}:
            if old := next((trial for trial in begun if bool(trial.draw) == is_drawn), None):
                config = row.job(old.seed, old.draw, old.test_domain).config
                folder.check_unchanged(old, config, resuming=False)
