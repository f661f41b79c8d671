"""`idag reproduce leaderboard`: every algorithm with its defaults, on three kinds of data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from idag_bench.output.locking import sole_writer
from idag_bench.output.table import Number, Score, Table, spread
from idag_bench.settings.components import components_of
from idag_bench.settings.config import checked_early, data_options
from idag_bench.settings.early import read_data
from idag_bench.settings.parsing import Settings, flatten
from idag_bench.settings.registry import ALGORITHMS, REFERENCE
from idag_bench.speed.step_cases import CASES
from idag_bench.speed.step_jax import time_step
from idag_bench.studies.reproduce import experiment
from idag_bench.studies.reproduce.experiment import Overrides, SavedResults
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.runner import run_sweep
from idag_bench.studies.sweeps.selection import select_runs
from idag_bench.studies.sweeps.study import Study, SweepMethod, pop_subtables, pop_table
from idag_bench.studies.sweeps.trials import group_by, slug
from idag_jax import AlgorithmSpec, Regression, SolverSpec
from idag_jax.backbones import MLP

_TIMED_STEPS = 30
_NOT_RUN = Number("–")


class Benchmark(NamedTuple):
    """One data set of the leaderboard, on which the algorithms run as one sweep."""

    name: str
    settings: Settings
    sweep: Settings
    views: Any
    """The views of the algorithms that need some. None leaves those algorithms out."""
    without: Sequence[str]
    """Algorithms that cannot take this data."""
    is_table: bool = False
    score: str = "accuracy"


def read_benchmarks(tables: Settings, changes: Overrides, out: Path) -> list[Benchmark]:
    """Returns a benchmark for each of a preset's `[parts]` and `[files]`."""
    overrides = changes.run_settings
    root = experiment.data_root(overrides.pop("data_dir", None))

    def benchmark(name: str, table: Settings) -> Benchmark:
        sweep, views = pop_table(table, "sweep") | changes.sweep, table.pop("views", None)
        without = table.pop("without", ())
        table |= {"data_dir": root / table["data_dir"]} if "data_dir" in table else {}
        return Benchmark(name, checked_early(flatten(table) | overrides), sweep, views, without)

    benchmarks = [benchmark(*part) for part in pop_subtables(tables, "parts").items()]
    for name, table in experiment.pop_files(tables).items():
        source = root / "tables" / name
        copy = experiment.group_sites(source, table.get("domain", ""), out / "tables")
        entry = benchmark(copy.stem, table | {"data": copy})
        classes = read_data(str(copy), data_options(entry.settings)).classes
        benchmarks.append(entry._replace(is_table=True, score=experiment.table_score(classes)))
    return benchmarks


def _applies(spec: AlgorithmSpec | SolverSpec, benchmark: Benchmark) -> bool:
    """Says whether an algorithm can run on a benchmark."""
    if isinstance(spec, SolverSpec):
        fits = spec.takes_tables if benchmark.is_table else benchmark.settings.get("frozen")
        return bool(fits) and not spec.needs_class_names
    if spec.name in benchmark.without or (spec.view_loss and benchmark.views is None):
        return False
    try:
        return benchmark.score != "rmse" or bool(spec(MLP(()), task=Regression()))
    except ValueError:  # It only classifies.
        return False


def study_of(benchmark: Benchmark, names: list[str]) -> Study:
    """Returns a benchmark's sweep. All algorithms get the same network, with no bottleneck."""
    methods = {}
    for name in names:
        if _applies(spec := components_of({"algorithm": name}).algorithm, benchmark):
            method: Settings = {"algorithm": name}
            method |= {"views": benchmark.views} if spec.view_loss and benchmark.views else {}
            common = benchmark.settings | {f"{spec.section}.bottleneck": 0}
            methods[spec.name] = SweepMethod(experiment.for_method(common, method))
    return Study(methods=methods, sweep=benchmark.sweep | {"draws": 1})


def _scores(benchmark: Benchmark, method: str, out: Path, rule: Any) -> list[float] | None:
    """Returns each seed's mean score, or none if a run is missing, or None if none is planned."""
    folder = SweepFolder(out / slug(benchmark.name))
    if not (runs := [(t, folder.result(t)) for t in folder.trials() if t.method == method]):
        return None
    if len(selected := select_runs(rule, runs)) < len(runs):
        return []
    score = Score(benchmark.score, (result for _, result in runs))
    seeds = group_by(selected.values(), lambda run: run.trial.seed).values()
    return [float(np.mean([score.of(run.scores) for run in same_seed])) for same_seed in seeds]


def _accuracy(benchmark: Benchmark, method: str, out: Path, rule: str) -> Number:
    scores = _scores(benchmark, method, out, rule)
    return _NOT_RUN if scores is None else experiment.percent(scores)


def _error_ratio(tables: list[Benchmark], method: str, out: Path) -> Number:
    """Returns the geometric mean, over some tables, of a method's error divided by ERM's."""
    logs = []
    for table in tables:
        scores, erm = (_scores(table, name, out, "validation") for name in (method, REFERENCE))
        if not (scores and erm):
            return _NOT_RUN if scores is None else Number("missing")
        means = np.array([np.mean(scores), np.mean(erm)])
        errors = means if table.score == "rmse" else 1 - means
        logs.append(np.log(np.maximum(errors, 1e-9)) @ [1, -1])
    return spread([float(np.exp(np.mean(logs)))], "{:.3f}".format)


def _columns(benchmarks: list[Benchmark], method: str, out: Path) -> dict[str, Number]:
    """Returns a method's cells, by the titles of their columns."""
    cells = {}
    for images in (benchmark for benchmark in benchmarks if not benchmark.is_table):
        cells[images.name] = _accuracy(images, method, out, "validation")
        cells[f"{images.name}, last step"] = _accuracy(images, method, out, "last")
    for title, is_regression in ("tables of classes", False), ("tables of numbers", True):
        if tables := [b for b in benchmarks if b.is_table and (b.score == "rmse") == is_regression]:
            cells[title] = _error_ratio(tables, method, out)
    return cells


def _step_milliseconds(name: str) -> float:
    case = CASES["mlp"][0]
    case = replace(case, algorithm=name, shape=(math.prod(case.shape),), with_peer=False)
    return time_step(case, "float32", _TIMED_STEPS)[0].median_ms


def run(tables: Settings, changes: Overrides, out: Path) -> list[Table]:
    benchmarks = read_benchmarks(tables, changes, out)
    names = list(dict.fromkeys([REFERENCE, *changes.chosen(ALGORITHMS, "algorithm")]))
    for benchmark in benchmarks:
        if (study := study_of(benchmark, names)).methods:
            run_sweep(study, out / slug(benchmark.name), changes.shard)
            jax.clear_caches()  # No compiled program serves two benchmarks.
    rows: list[list[str]] = []
    with sole_writer(out, wait=True):
        saved = SavedResults(out, {})
        for name in names:
            cells, cost = _columns(benchmarks, name, out), _NOT_RUN
            if components_of({"algorithm": name}).reads("learning_rate"):  # So it has a step.
                cost = spread([saved.once(name, _step_milliseconds, name)], "{:.1f}".format)
            if any(cell is not _NOT_RUN for cell in cells.values()):
                rows.append([name, *cells.values(), cost])
    notes = [
        "Accuracy is in %, as mean ± standard error over seeds. For tables, a cell is the "
        "geometric mean of the error divided by ERM's, so lower is better. A step is timed on "
        "Colored MNIST's MLP. A dash means that the algorithm does not apply, or has no views."
    ]
    header = ["algorithm", *cells, "ms a step"]
    return [Table("Every algorithm with its defaults, on held-out domains", header, rows, notes)]
