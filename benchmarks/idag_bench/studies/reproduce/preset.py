"""Runs a preset: a sweep's TOML file with tables for `experiment`, `published` and each scale."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from idag_bench.output.destinations import EXPERIMENT, SWEEP, check_folder
from idag_bench.output.files import write_text
from idag_bench.output.formats import show
from idag_bench.output.locking import sole_writer
from idag_bench.output.table import Table
from idag_bench.settings.config import checked_early
from idag_bench.settings.parsing import Settings, build_config, read_toml
from idag_bench.studies.reports.tables import sweep_table
from idag_bench.studies.reproduce import leaderboard, planted, shortcuts, synthetic, triangle
from idag_bench.studies.reproduce import tables as real_tables
from idag_bench.studies.reproduce.experiment import Overrides
from idag_bench.studies.reproduce.extras import EXTRAS, FIGURES
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.runner import run_sweep
from idag_bench.studies.sweeps.study import parse_study, pop_table
from idag_data.errors import InputError, choose

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}

_EXPERIMENTS = {
    "triangle": triangle.run,
    "synthetic": synthetic.run,
    "planted": planted.run,
    "tables": real_tables.run,
    "leaderboard": leaderboard.run,
    "shortcuts": shortcuts.run,
}
"""The kinds of experiment other than "sweep". Each is called as `run(tables, changes, out)`."""


@dataclass(frozen=True, kw_only=True)
class ExperimentConfig:
    """A preset's `[experiment]` table."""

    kind: str = "sweep"
    extras: tuple[str, ...] = ()
    changes: str = ""
    """How it differs from the published protocol."""


def _merged(tables: Settings, overlay: Settings) -> Settings:
    """Merges `overlay` into `tables` key by key, but replaces `methods` and `search` whole."""
    merged = tables | overlay
    for key in overlay.keys() - {"methods", "search"}:
        if isinstance(overlay[key], dict) and isinstance(tables.get(key), dict):
            merged[key] = _merged(tables[key], overlay[key])
    return merged


def at_scale(tables: Settings, scale: str) -> Settings:
    """Returns a preset's tables, with `[cpu]` or `[laptop]` laid over them at that scale."""
    scales = {"cpu": pop_table(tables, "cpu"), "paper": {}}
    scales |= {"laptop": pop_table(tables, "laptop")} if "laptop" in tables else {}
    return _merged(tables, scales[choose(scale, scales, "scale")])


def _published(table: Settings) -> Table | None:
    title, columns = str(table.pop("source", "Published")), table.pop("columns", [])
    if not all(isinstance(row, list) and len(row) == len(columns) for row in table.values()):
        raise InputError("Each row of [published] needs a value for each of its columns.")
    rows = [[name, *map(str, values)] for name, values in table.items()]
    return Table(title, ["method", *map(str, columns)], rows) if rows else None


def _sweep(tables: Settings, changes: Overrides, extras: tuple[str, ...], out: Path) -> list[Table]:
    """Runs a preset's sweep, and makes its extras once every trial is done."""
    check_folder(out, "reproduce", SWEEP, FIGURES if extras else ())
    study, overrides = parse_study(tables), checked_early(changes.run_settings)
    study = replace(study, sweep=study.sweep | changes.sweep, overrides=overrides)
    study = study.with_algorithms([]).per_method()
    methods = {name: study.methods[name] for name in changes.chosen(study.methods, "method")}
    makers = [EXTRAS[choose(name, EXTRAS, "extra")] for name in extras]
    running = changes.shard, "auto", changes.keep_weights, changes.devices_per_trial
    run_sweep(replace(study, methods=methods), out, *running)
    folder = SweepFolder(out)
    made = [make(folder) for make in makers] if all(map(folder.is_done, folder.trials())) else []
    return [sweep_table(folder, None, None), *filter(None, made)]


def reproduce(name: str, scale: str, changes: Overrides, out: Path) -> None:
    """Runs an experiment and prints its tables. `name` is a preset's name, or a copy's path."""
    is_copy = name.lower().endswith(".toml")
    path = Path(name) if is_copy else PRESETS[choose(name, PRESETS, "preset")]
    tables = at_scale(read_toml(path, dict), scale)
    experiment = build_config(pop_table(tables, "experiment"), ExperimentConfig)
    published = _published(pop_table(tables, "published"))
    if (kind := choose(experiment.kind, ["sweep", *_EXPERIMENTS], "kind")) == "sweep":
        results = _sweep(tables, changes, experiment.extras, out)
    else:
        check_folder(out, "reproduce", EXPERIMENT, [triangle.FIGURE] if kind == "triangle" else [])
        # The leaderboard is made of sweeps, whose shards may run at the same time.
        with contextlib.nullcontext() if kind == "leaderboard" else sole_writer(out):
            results = _EXPERIMENTS[kind](tables, changes, out)
    if not (copy := out / path.name).exists():
        write_text(copy, path.read_text(encoding="utf-8-sig"))
    for table in filter(None, [*results, published]):
        show(table)
        print()
    if experiment.changes:
        print(f"Changed from the paper: {' '.join(experiment.changes.split())}")
    if changes.options:
        print(f"These options override the preset: {' '.join(changes.options)}")
    print(f"To vary the experiment, edit {copy} and give its path in place of the name.")
