"""`idag reproduce tables`: `idag fit`'s left-out scores, with and without a planted shortcut."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import gmean

from idag_bench.applied.fitting.cross_validation import (
    CrossValidation,
    predict_left_out,
    score_sites,
)
from idag_bench.applied.fitting.findings import counted_scores, mean_coverage
from idag_bench.applied.fitting.references import LINEAR, MEAN, TREES
from idag_bench.output.progress import progress_bar
from idag_bench.output.table import Score, Table
from idag_bench.runs.data import InputSettings, RunData
from idag_bench.settings.keywords import settings_from
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.parsing import Settings, build_config, settings_of
from idag_bench.settings.resolve import resolve
from idag_bench.studies.reproduce.experiment import Overrides, SavedResults, pop_files
from idag_data.errors import InputError, listed

_PLANTED = "planted"


@dataclass(frozen=True, kw_only=True)
class TablesConfig:
    """The experiment's settings, apart from the list of tables."""

    data_dir: str = ""
    seed: int = 0
    weakest: float = 1.0
    """The planted column is `strength · label + noise`, with label and noise of spread 1."""
    strongest: float = 3.0


def _with_shortcut(problem: CrossValidation, config: TablesConfig) -> tuple[CrossValidation, Any]:
    """Adds a column that follows the label. Also returns x with that column's sign reversed."""
    (x, y, domain), rng = problem.rows, np.random.default_rng(config.seed)
    strengths = rng.permutation(np.linspace(config.weakest, config.strongest, len(problem.sites)))
    signal, noise = strengths[domain] * (y - y.mean()) / y.std(), rng.normal(size=len(y))
    aligned, flipped = (np.column_stack([x, s * signal + noise]).astype("f") for s in (1, -1))
    batch = {"x": aligned, "y": y, "domain": domain, "mask": np.ones(len(y), bool)}
    batch = {key: values[:, None] for key, values in batch.items()}
    return replace(problem, batch=batch, origins=[*problem.origins, _PLANTED]), flipped


def _cross_validate(problem: CrossValidation, test_x: Any = None) -> dict[str, Any]:
    """Returns the scores by left-out site, and the columns that each fold took for shortcuts."""
    with progress_bar("left-out folds", problem.fold.max() + 1, lines=0) as advance:
        left_out = predict_left_out(problem, advance, test_x)
    features = [*problem.fitted.encoding.features, _PLANTED][: len(problem.origins)]
    report = problem.model.spec.report
    assert report
    named = [report(fold.state, features)["shortcuts"] for fold in left_out.folds]
    return {"score": problem.score, "sites": score_sites(problem, left_out), "shortcuts": named}


def _plain_and_planted(path: Path, options: Settings, config: TablesConfig) -> dict[str, Any]:
    run, dataset = resolve(settings_from(options | {"data": path, "seed": config.seed}, {}, {}))
    data = RunData(InputSettings.of(run), dataset).encoded(None)
    problem = CrossValidation.of(data, ModelSettings.of(run), config.seed)
    plain = _cross_validate(problem)
    return {"plain": plain, _PLANTED: _cross_validate(*_with_shortcut(problem, config))}


def _errors(result: dict[str, Any]) -> dict[str, float]:
    """Returns each model's mean error over the left-out sites."""
    means = {name: scores.mean() for name, scores in counted_scores(result["sites"]).items()}
    return means if result["score"] == "rmse" else {name: 1 - v for name, v in means.items()}


def _plain_table(results: dict[str, Any]) -> Table:
    rows, ratios, covered, notes = [], [], [], []
    for name, result in results.items():
        score, errors = Score(result["score"], []), _errors(result)
        means = (score.text(scores.mean()) for scores in counted_scores(result["sites"]).values())
        ratios.append(next(iter(errors.values())) / min(errors[LINEAR], errors[TREES]))
        covered.append(mean_coverage(result["sites"]))
        rows.append([name, score.title, *means, f"{ratios[-1]:.3f}", f"{covered[-1]:.1%}"])
        if shortcuts := sorted({column for fold in result["shortcuts"] for column in fold}):
            notes.append(f"In {name}, some fold left out {listed(shortcuts)} as a shortcut.")
    summary = (
        "The ratio divides the error (1 − AUC, 1 − accuracy or RMSE) by that of the better "
        f"scikit-learn model. Its geometric mean is {gmean(ratios):.3f}, and its largest "
        f"{max(ratios):.3f}. The 90% sets cover {np.mean(covered):.1%} of rows on average."
    )
    header = ["table", "score", *errors, "ratio", "covered"]
    return Table("Means over left-out sites", header, rows, [summary, *notes], 2)


def _planted_table(results: dict[str, Any]) -> Table:
    rows = []
    for name, result in results.items():
        before, after = _errors(result["plain"]), _errors(result[_PLANTED])
        leads = {model: before[MEAN] - before[model] for model in before if model != MEAN}
        kept = (
            f"{(after[MEAN] - after[model]) / lead:.0%}" if lead > 0 else "no lead"
            for model, lead in leads.items()
        )
        folds = result[_PLANTED]["shortcuts"]
        rows.append([name, *kept, f"{sum(_PLANTED in fold for fold in folds)} of {len(folds)}"])
    title = "With a planted column that reverses at the left-out sites"
    note = "A cell is the share that a model keeps of its lead over predicting the mean."
    return Table(title, ["table", *leads, "folds that name it"], rows, [note])


def run(tables: Settings, changes: Overrides, out: Path) -> list[Table]:
    files = pop_files(tables)
    by_stem = {Path(name).stem: name for name in files}
    stems = replace(changes, methods=[Path(name).stem for name in changes.methods])
    names = [by_stem[stem] for stem in stems.chosen(by_stem, "table")]
    config = build_config(changes.applied_to(tables), TablesConfig)
    saved = SavedResults(out, settings_of(replace(config, data_dir="")))  # The files may move.
    if not config.data_dir:
        raise InputError(f"Give --data-dir, a folder with {', '.join(names)}.")
    paths, results = {name: Path(config.data_dir).expanduser() / name for name in names}, {}
    if absent := [name for name, path in paths.items() if not path.is_file()]:
        raise InputError(
            f"{config.data_dir} lacks {', '.join(absent)}. docs/tables.md says where each is "
            "from, and --method FILE runs one alone."
        )
    with progress_bar("tables", len(paths)) as advance:
        for name, path in paths.items():
            results[path.stem] = saved.once(name, _plain_and_planted, path, files[name], config)
            advance(len(results), name)
    return [_plain_table({n: r["plain"] for n, r in results.items()}), _planted_table(results)]
