"""A preset is a sweep's TOML file with three more tables: `experiment`, `published` and `cpu`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from idag_bench.output.destinations import EXPERIMENT, SWEEP, check_folder
from idag_bench.output.files import write_text
from idag_bench.output.formats import show
from idag_bench.output.locking import sole_writer
from idag_bench.output.table import Table
from idag_bench.settings.config import checked_early
from idag_bench.settings.parsing import (
    Settings,
    build_config,
    read_assignments,
    read_toml,
    settings_of,
)
from idag_bench.studies.reports.tables import sweep_table
from idag_bench.studies.reproduce import leaderboard, planted, synthetic, triangle
from idag_bench.studies.reproduce.extras import EXTRAS
from idag_bench.studies.reproduce.saved_figures import SavedFigures
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.runner import run_sweep
from idag_bench.studies.sweeps.study import parse_study, table_in
from idag_data import InputError
from idag_data.errors import choose

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}

_FIGURES = ("figure-d1.png", "figure-3.png")
_SIMULATIONS: dict[str, Any] = {
    "triangle": (triangle.TriangleConfig, triangle.run),
    "synthetic": (synthetic.SyntheticConfig, synthetic.run),
    "planted": (planted.PlantedConfig, planted.run),
}


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Holds a preset's `[experiment]` table."""

    kind: Literal[
        "sweep", "triangle", "synthetic", "planted", "tables", "leaderboard", "shortcuts"
    ] = "sweep"
    extras: tuple[str, ...] = ()
    changes: str = ""
    """How it differs from the published protocol."""


def _merged(tables: Settings, overlay: Settings) -> Settings:
    """Merges `overlay` into `tables` key by key, but replaces `methods` and `search` whole."""
    merged = dict(tables)
    for key, value in overlay.items():
        deep = isinstance(value, dict) and isinstance(tables.get(key), dict)
        merged[key] = (
            _merged(tables[key], value) if deep and key not in ("methods", "search") else value
        )
    return merged


def at_scale(tables: Settings, scale: str) -> Settings:
    overlay = table_in(tables, "cpu")
    return _merged(tables, overlay) if choose(scale, ("cpu", "paper"), "scale") == "cpu" else tables


def _published(table: Settings) -> Table | None:
    title, columns = str(table.pop("source", "Published")), table.pop("columns", [])
    if not all(isinstance(row, list) and len(row) == len(columns) for row in table.values()):
        raise InputError("Each row of [published] needs a value for each of its columns.")
    rows = [[name, *map(str, values)] for name, values in table.items()]
    return Table(title, ["method", *map(str, columns)], rows) if rows else None


def _sweep(tables: Settings, given: "Changes", extras: tuple[str, ...], out: Path) -> list[Table]:
    study = parse_study(tables)
    overrides = checked_early(given.settings | read_assignments(given.assignments))
    study = dataclasses.replace(study, sweep=study.sweep | given.sweep, overrides=overrides)
    study = study.with_algorithms([]).dealt_out()
    wanted = [choose(name, study.methods, "method") for name in given.methods] or study.methods
    study = dataclasses.replace(study, methods={name: study.methods[name] for name in wanted})
    makers = [EXTRAS[choose(name, EXTRAS, "extra")] for name in extras]
    run_sweep(study, out, given.shard, "auto", given.keep_weights, given.devices_per_trial)
    folder = SweepFolder(out)
    whole = all(map(folder.is_done, folder.trials()))
    made = [make(folder) for make in makers if whole]
    return [sweep_table(folder, None, None), *filter(None, made)]


def _real_tables(tables: Settings, given: "Changes", out: Path) -> list[Table]:
    from idag_bench.studies.reproduce.tables import (  # scikit-learn is slow to import.
        TablesConfig,
        run,
    )

    files = table_in(tables, "files")
    stems = {Path(name).stem: name for name in files}
    wanted = [stems[choose(Path(name).stem, stems, "table")] for name in given.methods] or [*files]
    settings = tables | given.settings | given.sweep | read_assignments(given.assignments)
    config = build_config(settings, TablesConfig)
    decisive = settings_of(dataclasses.replace(config, data_dir=""))  # The files may move.
    with sole_writer(out):
        saved = SavedFigures(out / "figures.json", decisive)
        return run(config, {name: table_in(files, name) for name in wanted}, saved)


def _shortcuts(tables: Settings, given: "Changes", out: Path) -> list[Table]:
    from idag_bench.studies.reproduce.shortcuts import ShortcutsConfig, problems_of, run

    methods, problems = table_in(tables, "methods"), {p.name: p for p in problems_of(tables)}
    wanted = [choose(name, problems, "problem") for name in given.methods] or [*problems]
    settings = tables | given.settings | given.sweep | read_assignments(given.assignments)
    config = build_config(settings, ShortcutsConfig)
    with sole_writer(out):
        saved = SavedFigures(out / "figures.json", {})
        return run(config, [problems[name] for name in wanted], methods, saved, out)


@dataclass(frozen=True)
class Changes:
    """Holds what the command line changes in a preset."""

    settings: Settings
    sweep: Settings
    assignments: list[str]
    methods: list[str]
    shard: tuple[int, int]
    keep_weights: str | None = None
    devices_per_trial: int = 1

    @property
    def options(self) -> list[str]:
        """Spells out, as they are typed, the options that can alter the figures."""
        typed = []
        for key, value in (self.settings | self.sweep).items():
            flag = "test-domain" if key == "test_domains" else key.replace("_", "-")
            values = value if isinstance(value, list | tuple) else [value]
            typed += [f"--{flag} {each}" for each in values]
        typed += [f"--method {name}" for name in self.methods]
        return typed + [f"--set {assignment}" for assignment in self.assignments]


def reproduce(name: str, scale: str, given: Changes, out: Path) -> None:
    """Runs an experiment. `name` is a preset's name, or the path of a copy of one."""
    path = (
        Path(name) if name.lower().endswith(".toml") else PRESETS[choose(name, PRESETS, "preset")]
    )
    tables = at_scale(read_toml(path, dict), scale)
    experiment = build_config(table_in(tables, "experiment"), Experiment)
    published = _published(table_in(tables, "published"))
    if experiment.kind != "sweep":
        figures = ["figure-2.png"] * (experiment.kind == "triangle")
        check_folder(out, "reproduce", EXPERIMENT, figures)
    if experiment.kind == "sweep":
        check_folder(out, "reproduce", SWEEP, _FIGURES if experiment.extras else ())
        results = _sweep(tables, given, experiment.extras, out)
    elif experiment.kind == "tables":
        results = _real_tables(tables, given, out)
    elif experiment.kind == "shortcuts":
        results = _shortcuts(tables, given, out)
    elif experiment.kind == "leaderboard":
        results = leaderboard.run(tables, given, out)
    else:
        kind, run = _SIMULATIONS[experiment.kind]
        settings = tables | given.settings | given.sweep | read_assignments(given.assignments)
        config = build_config(settings, kind)
        with sole_writer(out):
            results = [run(config, SavedFigures(out / "figures.json", settings_of(config)), out)]
    if not (copy := out / path.name).exists():
        write_text(copy, path.read_text(encoding="utf-8-sig"))
    for table in filter(None, [*results, published]):
        show(table)
        print()
    if experiment.changes:
        print(f"Changed from the paper: {' '.join(experiment.changes.split())}")
    if given.options:
        print(f"These options override the preset: {' '.join(given.options)}")
    print(f"To vary it, edit {copy} and give its path as NAME.")
