"""The sweeps behind the leaderboard, and which algorithm takes part in which."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from idag_bench.output.destinations import check_file
from idag_bench.output.files import write_text
from idag_bench.settings.components import components_of
from idag_bench.settings.config import checked_early, data_options
from idag_bench.settings.parsing import Settings, flatten, read_assignments
from idag_bench.settings.resolve import read_data
from idag_bench.studies.sweeps.runner import run_sweep
from idag_bench.studies.sweeps.study import Method, Study, slug, table_in
from idag_data import InputError
from idag_data.errors import choose
from idag_data.tables.reader import read_table
from idag_jax import AlgorithmSpec, Regression, SolverSpec
from idag_jax.backbones import MLP
from idag_jax.solvers.folds import deal

if TYPE_CHECKING:
    from idag_bench.studies.reproduce.preset import Changes

_GROUPS = 4


class Part(NamedTuple):
    """One sweep of the leaderboard."""

    name: str
    settings: Settings
    sweep: Settings
    views: Any = None
    """For the algorithms that need views. None leaves those out."""
    without: Sequence[str] = ()
    """Algorithms that cannot take this data."""
    is_table: bool = False
    score: str = "accuracy"


def spec_of(name: str) -> AlgorithmSpec | SolverSpec:
    return components_of({"algorithm": name}).algorithm


def _takes_regression(spec: AlgorithmSpec) -> bool:
    try:
        return bool(spec(MLP(()), task=Regression()))
    except ValueError:
        return False


def _applies(spec: AlgorithmSpec | SolverSpec, part: Part) -> bool:
    if isinstance(spec, SolverSpec):
        fits = spec.takes_tables if part.is_table else part.settings.get("frozen")
        return bool(fits) and not spec.needs_class_names
    if spec.name in part.without or (spec.view_loss and part.views is None):
        return False
    return part.score != "rmse" or _takes_regression(spec)


def study_of(part: Part, names: list[str]) -> Study:
    """Every trained algorithm gets the same network, so none has a bottleneck of its own."""
    methods = {}
    for name in names:
        if _applies(spec := spec_of(name), part):
            own = part.settings | {"algorithm": name}
            own |= {"views": part.views} if spec.view_loss and part.views else {}
            own |= {f"{spec.section}.bottleneck": 0} if "bottleneck" in spec.fields else {}
            reads = components_of(own).reads
            skipped = ("steps", "decay_steps") if isinstance(spec, SolverSpec) else ()
            methods[spec.name] = Method(
                {k: v for k, v in own.items() if reads(k) and k not in skipped}
            )
    return Study(methods=methods, sweep=part.sweep | {"draws": 1})


def in_groups(source: Path, domain: str, out: Path) -> Path:
    """Copies a table with its sites dealt into a few groups, which then serve as the domains."""
    if not source.is_file():
        raise InputError(f"There is no table {source}. docs/tables.md says where each is from.")
    frame = read_table(source, [domain])
    column = choose(domain, frame.columns, "column")
    sites = frame[column].astype(str).to_numpy()
    frame[column] = [f"group {1 + each}" for each in deal(sites, sites, _GROUPS)]
    copy, text = out / f"{source.stem}.csv", frame.to_csv(index=False)
    check_file(copy, "reproduce", lambda path: b"group 1" in path.read_bytes())
    out.mkdir(parents=True, exist_ok=True)
    write_text(copy, text)
    return copy


def parts_of(tables: Settings, given: "Changes", out: Path) -> list[Part]:
    """Reads `[parts.NAME]`, and makes a part of each of `[files]` with the settings `[tables]`."""
    changes = given.settings | read_assignments(given.assignments)
    if "data_dir" not in changes:
        raise InputError("Give --data-dir, a folder that holds mnist, PACS and tables.")
    root = Path(changes.pop("data_dir")).expanduser()

    def part(name: str, own: Settings) -> Part:
        sweep, views = table_in(own, "sweep") | given.sweep, own.pop("views", None)
        without = own.pop("without", ())
        own |= {"data_dir": root / own["data_dir"]} if "data_dir" in own else {}
        return Part(name, checked_early(flatten(own) | changes), sweep, views, without)

    named, files, common = (table_in(tables, key) for key in ("parts", "files", "tables"))
    found = [part(name, table_in(named, name)) for name in list(named)]
    for name in list(files):
        own = common | table_in(files, name)
        copy = in_groups(root / "tables" / name, own.get("domain", ""), out / "tables")
        table = part(copy.stem, own | {"data": copy})
        classes = read_data(str(copy), data_options(table.settings)).classes
        score = {0: "rmse", 2: "auc"}.get(len(classes), "accuracy")
        found.append(table._replace(is_table=True, score=score))
    return found


def train(part: Part, names: list[str], out: Path, shard: tuple[int, int] = (0, 1)) -> None:
    if (study := study_of(part, names)).methods:
        run_sweep(study, out / slug(part.name), shard)
        jax.clear_caches()  # No program serves two parts.
