"""Holds each row of a sweep's table to one protocol, whichever domains and seeds are added."""

from collections import defaultdict

from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.study import Reader, Study, Trial, replanned
from idag_data import InputError

_ADVICE = "One row has one protocol: repeat its settings, or choose another --out."


def _check_steps(folder: SweepFolder, others: list[Trial], planned: list[Trial]) -> None:
    steps, cells = next(t.steps for t in planned if not t.draw), {t.cell for t in planned}
    for trial in others:
        if not trial.draw and trial.cell not in cells and trial.steps != steps:
            raise InputError(
                f"In {folder.path}, {trial.method} has {trial.steps} steps for seed {trial.seed} "
                f"with {trial.test_domain} held out, and now steps is {steps}. One row has one "
                "protocol: repeat its steps, or raise them for all its domains and seeds at once."
            )


def check_protocol(folder: SweepFolder, study: Study, read: Reader, planned: list[Trial]) -> None:
    """Refuses to add to a row with settings that would not give the trials that it already has."""
    if not folder.manifest.exists():
        return
    new, begun, witnesses = defaultdict(list), defaultdict(list), []
    stored = {trial.folder: trial for trial in folder.trained()}
    for trial in planned:
        new[trial.method].append(trial)
    for trial in stored.values():
        if trial.method in new and trial.left_out is None and folder.has_begun(trial):
            begun[trial.method].append(trial)
    for method, old in begun.items():
        own = new[method]
        if all(stored.get(trial.folder) == trial for trial in own) and (
            all(map(folder.has_begun, own)) or {t.cell for t in own} & {t.cell for t in old}
        ):
            continue  # It only resumes, and each trial is checked against its own settings.
        _check_steps(folder, old, own)
        domains = {trial.test_domain for trial in own}
        old.sort(key=lambda trial: trial.test_domain not in domains)
        for is_drawn in {bool(trial.draw) for trial in own}:
            witnesses += [trial for trial in old if bool(trial.draw) == is_drawn][:1]
    for trial, config in replanned(study, read, witnesses):
        if changes := folder.run(trial).changes(config):
            raise InputError(
                f"{folder.path} holds a sweep with other settings. In {trial.folder}, {changes}. "
                f"{_ADVICE}"
            )
