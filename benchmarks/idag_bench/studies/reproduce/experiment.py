"""What the experiments share: the command's changes to a preset, saved results, and tables."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from idag_bench.output.destinations import check_file
from idag_bench.output.files import write_json, write_text
from idag_bench.output.table import Number, spread
from idag_bench.settings.components import components_of
from idag_bench.settings.parsing import Settings, differences, read_assignments
from idag_bench.studies.sweeps.study import pop_subtables, pop_table
from idag_data.errors import InputError, choose
from idag_data.tables.reader import read_table
from idag_data.versioned import read_versioned
from idag_jax.solvers.folds import assign_folds

FORMAT_VERSION = 1
_SITE_GROUPS = 4


@dataclass(frozen=True)
class Overrides:
    """What the command line changes in a preset."""

    settings: Settings
    sweep: Settings
    assignments: list[str]
    methods: list[str]
    shard: tuple[int, int]
    keep_weights: str | None = None
    devices_per_trial: int = 1

    @property
    def run_settings(self) -> Settings:
        """The changes to each run's settings."""
        return self.settings | read_assignments(self.assignments)

    def applied_to(self, tables: Settings) -> Settings:
        """Returns the settings of an experiment that is not a sweep, with these changes."""
        return tables | self.sweep | self.run_settings

    def chosen(self, names: Iterable[str], kind: str) -> list[str]:
        """Returns the names that `--method` picks, or all of them."""
        return [choose(name, names, kind) for name in self.methods] or list(names)

    @property
    def options(self) -> list[str]:
        """The options that can alter the results, as they are typed."""
        typed = []
        for key, value in (self.settings | self.sweep).items():
            flag = "test-domain" if key == "test_domains" else key.replace("_", "-")
            values = value if isinstance(value, list | tuple) else [value]
            typed += [f"--{flag} {item}" for item in values]
        typed += [f"--method {name}" for name in self.methods]
        return typed + [f"--set {assignment}" for assignment in self.assignments]


class SavedResults:
    """Makes an experiment resumable, by saving each part's result in `figures.json`.

    It refuses a file whose results came from other `settings`.
    """

    def __init__(self, out: Path, settings: Settings) -> None:
        self._path = out / "figures.json"
        self._saved: Any = {"format_version": FORMAT_VERSION, "settings": settings, "parts": {}}
        if self._path.exists():
            self._saved = read_versioned(self._path, FORMAT_VERSION, "parts", "an experiment")
        if changes := differences(self._saved["settings"], settings, ()):
            raise InputError(f"{out} holds other settings: {changes}. Choose another --out.")

    def once(self, name: str, compute: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `compute(*arguments)`, which is called only if `name` has no saved result."""
        if name not in self._saved["parts"]:
            self._saved["parts"][name] = compute(*arguments)
            write_json(self._path, self._saved)
        return self._saved["parts"][name]

    def by_seed(
        self, name: str, seeds: range, compute: Callable[..., Any], *arguments: Any
    ) -> list[Any]:
        """Returns `compute(*arguments, seed)` for each seed."""
        return [self.once(f"{name}, {seed}", compute, *arguments, seed) for seed in seeds]


def percent(values: Sequence[float]) -> Number:
    """Returns the mean ± its standard error, in per cent."""
    return spread(values, lambda value: f"{100 * value:.1f}")


def data_root(data_dir: str | None) -> Path:
    if not data_dir:
        raise InputError("Give --data-dir, a folder that holds mnist, PACS and tables.")
    return Path(data_dir).expanduser()


def pop_files(tables: Settings) -> dict[str, Settings]:
    """Removes `[files]` and `[tables]`, and returns each file's settings, laid over the latter."""
    common = pop_table(tables, "tables")
    return {name: common | options for name, options in pop_subtables(tables, "files").items()}


def table_score(classes: Sequence[str]) -> str:
    """Returns the name of the score for a table with these classes."""
    return {0: "rmse", 2: "auc"}.get(len(classes), "accuracy")


def for_method(common: Settings, method: Settings) -> Settings:
    """Returns a method's settings, laid over those of the common ones that it reads."""
    reads = components_of(common | method).reads
    return {key: value for key, value in common.items() if reads(key)} | method


def group_sites(source: Path, domain: str, out: Path) -> Path:
    """Copies a table into `out`, with its sites merged into a few groups that serve as domains."""
    if not source.is_file():
        raise InputError(f"There is no table {source}. docs/tables.md says where each is from.")
    frame = read_table(source, [domain])
    column = choose(domain, frame.columns, "column")
    sites = frame[column].astype(str).to_numpy()
    frame[column] = [f"group {1 + group}" for group in assign_folds(sites, sites, _SITE_GROUPS)]
    copy = out / f"{source.stem}.csv"
    check_file(copy, "reproduce", lambda path: b"group 1" in path.read_bytes())
    out.mkdir(parents=True, exist_ok=True)
    write_text(copy, frame.to_csv(index=False))
    return copy
