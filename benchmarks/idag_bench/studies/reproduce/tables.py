"""`idag reproduce tables`: `idag fit`'s outer folds on each table, plain and with a shortcut."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import gmean

from idag_bench.applied.fitting.findings import counted_scores, mean_coverage
from idag_bench.applied.fitting.outer import Problem, by_site, leave_out
from idag_bench.applied.fitting.references import LINEAR, MEAN, TREES
from idag_bench.output.progress import counting
from idag_bench.output.table import Score, Table
from idag_bench.runs.data import InputSettings, RunData
from idag_bench.settings.keywords import settings_from
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.parsing import Settings
from idag_bench.settings.resolve import resolve
from idag_bench.studies.reproduce.saved_figures import SavedFigures
from idag_data import InputError
from idag_data.errors import listed

_PLANTED = "planted"


@dataclass(frozen=True, kw_only=True)
class TablesConfig:
    """Holds the experiment's settings, apart from the list of tables."""

    data_dir: str = ""
    seed: int = 0
    weakest: float = 1.0
    """The planted column is `strength · label + noise`, with label and noise of spread 1."""
    strongest: float = 3.0


def _problem(path: Path, options: Settings, seed: int) -> Problem:
    config, dataset = resolve(settings_from(options | {"data": path, "seed": seed}, {}, {}))
    data = RunData(InputSettings.of(config), dataset).encoded(None)
    return Problem.of(data, ModelSettings.of(config), seed)


def _with_shortcut(problem: Problem, config: TablesConfig) -> tuple[Problem, Any]:
    """Adds a column that follows the label. Also gives x as it is at a new site, reversed."""
    (x, y, domain), rng = problem.rows, np.random.default_rng(config.seed)
    strengths = rng.permutation(np.linspace(config.weakest, config.strongest, len(problem.sites)))
    signal, noise = strengths[domain] * (y - y.mean()) / y.std(), rng.normal(size=len(y))
    usual, reversed_ = (np.column_stack([x, s * signal + noise]).astype("f") for s in (1, -1))
    batch = {"x": usual, "y": y, "domain": domain, "mask": np.ones(len(y), bool)}
    batch = {key: values[:, None] for key, values in batch.items()}
    return dataclasses.replace(
        problem, batch=batch, origins=[*problem.origins, _PLANTED]
    ), reversed_


def _figures(problem: Problem, shown: Any = None) -> dict[str, Any]:
    with counting("left-out folds", problem.fold.max() + 1, lines=0) as advance:
        left_out = leave_out(problem, advance, shown)
    features = [*problem.fitted.encoding.features, _PLANTED][: len(problem.origins)]
    report = problem.model.spec.report
    assert report
    named = [report(fold.state, features)["shortcuts"] for fold in left_out.folds]
    return {"score": problem.score, "sites": by_site(problem, left_out), "shortcuts": named}


def _both(path: Path, options: Settings, config: TablesConfig) -> dict[str, Any]:
    problem = _problem(path, options, config.seed)
    return {"plain": _figures(problem), _PLANTED: _figures(*_with_shortcut(problem, config))}


def _errors(figures: dict[str, Any]) -> dict[str, float]:
    means = {name: own.mean() for name, own in counted_scores(figures["sites"]).items()}
    return means if figures["score"] == "rmse" else {name: 1 - v for name, v in means.items()}


def _plain_table(found: dict[str, Any]) -> Table:
    rows, ratios, covered = [], [], []
    for name, each in found.items():
        score, errors = Score(each["score"], []), _errors(each)
        means = (score.text(own.mean()) for own in counted_scores(each["sites"]).values())
        ratios.append(next(iter(errors.values())) / min(errors[LINEAR], errors[TREES]))
        covered.append(mean_coverage(each["sites"]))
        rows.append([name, score.title, *means, f"{ratios[-1]:.3f}", f"{covered[-1]:.1%}"])
    notes = [
        "The ratio is of errors (1 − AUC, 1 − accuracy or RMSE), against the better of "
        f"scikit-learn's two. Its geometric mean is {gmean(ratios):.3f}, and its largest "
        f"{max(ratios):.3f}. The 90% sets cover {np.mean(covered):.1%} of rows on average."
    ]
    for name, each in found.items():
        if shortcuts := sorted({column for fold in each["shortcuts"] for column in fold}):
            notes.append(f"In {name}, some fold left out {listed(shortcuts)} as a shortcut.")
    header = ["table", "score", *errors, "ratio", "covered"]
    return Table("Means over left-out sites", header, rows, notes, 2)


def _planted_table(found: dict[str, Any]) -> Table:
    rows = []
    for name, each in found.items():
        before, after = _errors(each["plain"]), _errors(each[_PLANTED])
        folds, models = each[_PLANTED]["shortcuts"], [model for model in before if model != MEAN]
        leads = {model: before[MEAN] - before[model] for model in models}
        kept = (
            f"{(after[MEAN] - after[model]) / lead:.0%}" if lead > 0 else "no lead"
            for model, lead in leads.items()
        )
        rows.append([name, *kept, f"{sum(_PLANTED in own for own in folds)} of {len(folds)}"])
    title = "With a planted column that reverses at the left-out sites: the lead over the mean kept"
    return Table(title, ["table", *models, "folds that name it"], rows)


def run(config: TablesConfig, files: dict[str, Settings], saved: SavedFigures) -> list[Table]:
    """`files` holds each table's options, by the name of its file in `data_dir`."""
    if not config.data_dir:
        raise InputError(f"Give --data-dir, a folder with {', '.join(files)}.")
    paths = {name: Path(config.data_dir).expanduser() / name for name in files}
    if absent := [name for name, path in paths.items() if not path.is_file()]:
        raise InputError(
            f"{config.data_dir} lacks {', '.join(absent)}. docs/tables.md says where each is "
            "from, and --method FILE runs one alone."
        )
    found = {}
    with counting("tables", len(files)) as advance:
        for name, path in paths.items():
            found[path.stem] = saved.once(name, functools.partial(_both, path, files[name], config))
            advance(len(found), name)
    return [_plain_table({n: each["plain"] for n, each in found.items()}), _planted_table(found)]
