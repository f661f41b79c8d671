"""`idag reproduce leaderboard`: every algorithm with its defaults, on three kinds of data."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from idag_bench.output.locking import sole_writer
from idag_bench.output.table import Number, Score, Table, spread
from idag_bench.settings.parsing import Settings
from idag_bench.settings.registry import ALGORITHMS
from idag_bench.speed.step_cases import CASES
from idag_bench.speed.step_jax import time_step
from idag_bench.studies.reproduce.leaderboard_parts import Part, parts_of, spec_of, train
from idag_bench.studies.reproduce.saved_figures import SavedFigures
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.selection import choose_runs
from idag_bench.studies.sweeps.study import slug
from idag_data.errors import choose
from idag_jax import SolverSpec

if TYPE_CHECKING:
    from idag_bench.studies.reproduce.preset import Changes

_TIMINGS = 30
_NONE = Number("–")


def _values(part: Part, method: str, out: Path, rule: Any = "validation") -> list[float] | None:
    """Each seed's mean over held-out domains. Empty if a run is missing; None if none is due."""
    folder = SweepFolder(out / slug(part.name))
    planned = folder.trials() if folder.manifest.exists() else []
    if not (runs := [(each, folder.result(each)) for each in planned if each.method == method]):
        return None
    if len(chosen := choose_runs(rule, runs)) < len(runs):
        return []
    score = Score(part.score, (result for _, result in runs))
    return [
        float(np.mean([score.of(each.scores) for cell, each in chosen.items() if cell[-1] == seed]))
        for seed in sorted({seed for *_, seed in chosen})
    ]


def _accuracy(values: list[float] | None) -> Number:
    return _NONE if values is None else spread(values, lambda value: f"{100 * value:.1f}")


def _ratio(parts: list[Part], method: str, out: Path) -> Number:
    """The geometric mean over tables of its error over ERM's."""
    logs = []
    for part in parts:
        own, erm = (_values(part, name, out) for name in (method, "erm"))
        if not (own and erm):
            return _NONE if own is None else Number("missing")
        errors = [
            np.mean(each) if part.score == "rmse" else 1 - np.mean(each) for each in (own, erm)
        ]
        logs.append(np.log(np.maximum(errors, 1e-9)) @ [1, -1])
    return spread([float(np.exp(np.mean(logs)))], "{:.3f}".format)


def _milliseconds(name: str) -> float:
    case = CASES["mlp"][0]
    case = dataclasses.replace(
        case, algorithm=name, shape=(math.prod(case.shape),), with_peer=False
    )
    return time_step(case, "float32", _TIMINGS)[0].median_ms


def run(tables: Settings, given: "Changes", out: Path) -> list[Table]:
    parts = parts_of(tables, given, out)
    wanted = [choose(name, ALGORITHMS, "algorithm") for name in given.methods] or [*ALGORITHMS]
    names = [*dict.fromkeys(["erm", *wanted])]
    for part in parts:
        train(part, names, out, given.shard)

    columns: dict[str, Callable[[str], Number]] = {}
    for part in (part for part in parts if not part.is_table):
        for rule, title in ("validation", part.name), ("last", f"{part.name}, last step"):
            columns[title] = lambda name, p=part, r=rule: _accuracy(_values(p, name, out, r))  # type: ignore[misc]
    for title, for_numbers in ("tables of classes", False), ("tables of numbers", True):
        if own := [p for p in parts if p.is_table and (p.score == "rmse") == for_numbers]:
            columns[title] = functools.partial(_ratio, own, out=out)
    rows: list[list[str]] = []
    with sole_writer(out, wait=True):
        saved = SavedFigures(out / "figures.json", {})
        for name in names:
            cells = [column(name) for column in columns.values()]
            if isinstance(spec_of(name), SolverSpec):
                cost = _NONE
            else:
                cost = spread(
                    [saved.once(name, functools.partial(_milliseconds, name))], "{:.1f}".format
                )
            rows += [[name, *cells, cost]] * any(cell is not _NONE for cell in cells)
    notes = [
        "Accuracy is in %, as mean ± standard error over seeds. A column of tables is the "
        "geometric mean of the error over ERM's, so lower is better. A step is timed on the MLP "
        "of Colored MNIST. A dash means that the algorithm does not apply, or "
        "lacks the views that it needs."
    ]
    header = ["algorithm", *columns, "ms a step"]
    return [Table("Every algorithm with its defaults, on held-out domains", header, rows, notes)]
