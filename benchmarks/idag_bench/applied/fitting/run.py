"""Trains the final model, cross-validates its method on outer folds, and writes the findings."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from idag_bench.applied.explaining.measure import measure
from idag_bench.applied.fitting.columns import describe_columns
from idag_bench.applied.fitting.cross_validation import (
    COVERAGE,
    CrossValidation,
    LeftOut,
    predict_left_out,
    score_sites,
)
from idag_bench.applied.fitting.findings import FORMAT_VERSION, read_findings
from idag_bench.applied.fitting.page import html
from idag_bench.output.destinations import RUN, check_file, output_kinds
from idag_bench.output.files import write_json, write_text
from idag_bench.output.locking import sole_writer
from idag_bench.output.pages import is_page_of
from idag_bench.output.progress import solving
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.preparing import Workspace
from idag_bench.runs.sources import data_folders
from idag_bench.runs.train import train
from idag_bench.runs.trained_model import open_run
from idag_bench.settings.components import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_data import Dataset, InputError
from idag_data.pipeline.splits import domain_roles

_BINS = 10
_MIN_ROWS = 8


def _reliability(problem: CrossValidation, left_out: LeftOut) -> list[list[float]]:
    """Returns the mean prediction and the mean outcome, in bins of equally many left-out rows."""
    outputs, y = next(iter(left_out.outputs.values())), problem.rows[1]
    if problem.score == "rmse":
        predicted, observed = problem.fitted.in_units(outputs[:, 0]), problem.fitted.in_units(y)
    elif problem.score == "auc":
        predicted, observed = softmax(outputs, axis=1)[:, 1], y
    else:
        predicted, observed = softmax(outputs, axis=1).max(1), outputs.argmax(1) == y
    bins = np.array_split(np.argsort(predicted, kind="stable"), min(_BINS, len(y)))
    return [[float(predicted[rows].mean()), float(observed[rows].mean())] for rows in bins]


def _findings(problem: CrossValidation, result: dict[str, Any]) -> dict[str, Any]:
    """Runs the outer cross-validation, and returns the contents of fit.json."""
    count, report = int(problem.fold.max()) + 1, result.get(problem.model.spec.section) or {}
    with solving("left-out folds", parts=count) as advance:
        left_out = predict_left_out(problem, advance)
    features = zip(problem.fitted.encoding.features, problem.origins, strict=True)
    shortcuts = [origin for name, origin in features if name in report.get("shortcuts", ())]
    columns = describe_columns(problem, left_out.folds, shortcuts) if problem.origins else []
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": result["algorithm"],
        "data": result["data"],
        "classes": problem.fitted.classes,
        "score": problem.score,
        "domains": len(problem.sites),
        "folds": count,
        "copies": problem.copy_counts(),
        "coverage": COVERAGE,
        "sites": score_sites(problem, left_out),
        "reliability": _reliability(problem, left_out),
        "columns": columns,
        "shortcuts": list(dict.fromkeys(shortcuts)),
        "choice": report.get("summary", ""),
    }


def _check_page(folder: RunFolder) -> None:
    """Checks that the page may be written. Outside a run folder, any page there is another's."""
    is_run = RUN in output_kinds(folder.path)
    check_file(folder.page, "fit", lambda path: is_run and is_page_of(path, ""))


def fit(config: RunConfig, dataset: Dataset, out: Path) -> dict[str, Any]:
    """Trains the model, writes fit.json and report.html, and returns the run's result.

    Whatever an earlier call has finished is not done again.
    """
    spec = config.components.algorithm
    if not config.components.solver:
        raise InputError(
            f"`idag fit` is for a method that makes its own choices, and {spec.name} does not. "
            "Train it with `idag train`, or compare it on held-out domains with `idag sweep`."
        )
    trained, _ = domain_roles(dataset, config.test_domain, config.train_domains)
    if (rows := sum(len(dataset.domains[name]) for name in trained)) < _MIN_ROWS:
        raise InputError(
            f"`idag fit` needs {_MIN_ROWS} rows or more to leave some out, not {rows}."
        )
    workspace, folder = Workspace(), RunFolder(out)
    folder.check_destination(config, data_folders(config.data, dataset))
    _check_page(folder)
    result = train(config, dataset, out, workspace).result
    with sole_writer(out):
        if not folder.findings.exists():
            data = workspace.split(config, dataset)
            encoded = workspace.prepare(data, config, folder, config.steps).encoded
            names = data.prompts and data.prompts.class_embeddings
            problem = CrossValidation.of(encoded, ModelSettings.of(config), config.seed, names)
            findings = _findings(problem, result)
            model = open_run(out, [plugin.value for plugin in config.components.plugins.values()])
            write_json(folder.findings, findings | {"explanation": measure(model, folder, dataset)})
        _check_page(folder)
        write_text(folder.page, html(read_findings(folder)))
    return result
