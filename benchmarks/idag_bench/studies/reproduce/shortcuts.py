"""`idag reproduce shortcuts`: which methods rely on a shortcut, and which report a false one."""

import functools
import itertools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import gmean
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from idag_bench.output.console import say
from idag_bench.output.table import Table
from idag_bench.runs.frozen import cached_features, pictures
from idag_bench.runs.preparing import Workspace
from idag_bench.runs.train import train
from idag_bench.settings.components import RunConfig
from idag_bench.settings.config import checked_early, data_options
from idag_bench.settings.early import read_data
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.parsing import PythonObject, Settings, build_config, flatten
from idag_bench.settings.registry import REFERENCE
from idag_bench.settings.resolve import resolve
from idag_bench.studies.reproduce import experiment
from idag_bench.studies.reproduce.shortcut_data import BUILDERS, UNSEEN, ShortcutData
from idag_bench.studies.sweeps.study import pop_subtables
from idag_bench.studies.sweeps.trials import slug
from idag_jax.backbones.weights import find_weights

Runs = list[list[dict[str, Any]]]
"""A method's results on one case, by seed and held-out domain."""


@dataclass(frozen=True, kw_only=True)
class ShortcutsConfig:
    """The experiment's settings, apart from its cases and methods."""

    data_dir: str = ""
    seeds: int = 3
    first_seed: int = 0


class ShortcutCase(NamedTuple):
    """One data set with its settings, the domains to hold out in turn, and the methods to run."""

    name: str
    settings: Settings
    test_domains: list[str]
    methods: list[str]
    is_table: bool


def pop_cases(tables: Settings) -> dict[str, ShortcutCase]:
    """Removes a preset's `[problems]` and `[files]`, and returns a case for each, by name."""
    files, cases = experiment.pop_files(tables), {}
    for name, table in (pop_subtables(tables, "problems") | files).items():
        held_out, methods = table.pop("test_domains", [UNSEEN]), table.pop("methods", [])
        cases[name] = ShortcutCase(name, flatten(table), held_out, methods, name in files)
    return cases


def _load(case: ShortcutCase, root: Path, seed: int, out: Path) -> tuple[Settings, ShortcutData]:
    """Returns a case's settings and its data for one seed."""
    settings = case.settings | {"seed": seed}
    if (name := settings.get("data", "")) in BUILDERS:
        return settings | {"data": PythonObject(name)}, BUILDERS[name](root, seed)
    if case.is_table:
        source, domain = root / "tables" / case.name, str(settings.get("domain"))
        settings["data"] = experiment.group_sites(source, domain, out / "tables")
    else:
        settings["data_dir"] = root / "mnist"
    settings = checked_early(settings)
    return settings, ShortcutData(read_data(settings["data"], data_options(settings)))


def _oracle_accuracy(data: ShortcutData, config: RunConfig) -> float:
    """Scores a linear discriminant on frozen features, with the true shortcut projected out."""
    extractor, parts = ModelSettings.of(config).extractor, data.dataset.domains.values()
    assert extractor
    shape, weights = (config.image_size, config.image_size, 3), find_weights(extractor.source)
    x = np.concatenate(cached_features(extractor, weights, shape, [pictures(e.x) for e in parts]))
    y, seen = np.concatenate([e.y for e in parts]), slice(-len(data.dataset.domains[UNSEEN]))
    count = data.shortcut.max() + 1
    design = np.hstack([np.eye(count)[data.shortcut], np.eye(y.max() + 1)[y]])
    effects = np.linalg.lstsq(design[seen], x[seen])[0][:count]
    directions = np.linalg.svd(effects - effects.mean(0), full_matrices=False)[2][:-1]
    x = x - x @ directions.T @ directions
    model = LinearDiscriminantAnalysis("lsqr", shrinkage=1 / 3).fit(x[seen], y[seen])
    return float(model.score(x[seen.stop :], y[seen.stop :]))


def _train_once(
    load: Callable[[], Any], method: Settings, workspace: Workspace, folder: Path
) -> dict[str, Any]:
    """Trains one run, deletes its folder, and returns its scores on the held-out domain."""
    common, data = load()
    config, dataset = resolve(experiment.for_method(common, method), lambda *_: data.dataset)
    result = train(config, dataset, folder, workspace).result
    shutil.rmtree(folder)  # Hundreds of runs' weights would fill a disk.
    scores, score = result["scores"][method["test_domain"]], experiment.table_score(dataset.classes)
    has_oracle = data.shortcut is not None and result["algorithm"] == REFERENCE
    return {
        "accuracy": scores.get("accuracy"),
        "error": scores[score] if score == "rmse" else 1 - scores[score],
        "children": (result.get("children") or {}).get("count"),
        "ceiling": _oracle_accuracy(data, config) if has_oracle else data.ceiling,
    }


def _with_children(runs: Runs) -> str:
    """Returns how many of the runs found a child of the label, if the method looks for any."""
    counts = [run["children"] for run in itertools.chain(*runs)]
    return "" if None in counts else f"{np.count_nonzero(counts)} of {len(counts)}"


def _accuracy_table(results: dict[str, dict[str, Runs]]) -> Table:
    def mean(runs: Runs, key: str) -> str:
        return experiment.percent([float(np.mean([run[key] for run in seed])) for seed in runs])

    rows = []
    for name, methods in results.items():
        rows += [[name, m, mean(r, "accuracy"), _with_children(r)] for m, r in methods.items()]
        if (reference := methods.get(REFERENCE)) and reference[0][0]["ceiling"] is not None:
            rows.append([name, "knowing the shortcut", mean(reference, "ceiling"), ""])
    header = ["data", "method", "unseen, %", "runs with a child"]
    return Table("Accuracy on the unseen domain, with its standard error", header, rows, [], 2)


def _error_table(results: dict[str, dict[str, Runs]]) -> Table:
    def error(runs: Runs) -> float:
        return float(np.mean([run["error"] for run in itertools.chain(*runs)]))

    cases = list(results.values())
    methods = [name for name in cases[0] if name != REFERENCE]
    ratios = [[error(case[m]) / error(case[REFERENCE]) for m in methods] for case in cases]
    pairs = [*zip(results, ratios, strict=True), ("geometric mean", gmean(ratios))]
    rows = [[name, *map("{:.3f}".format, values)] for name, values in pairs]
    pooled = ([seed for case in cases for seed in case[method]] for method in methods)
    rows.append(["runs with a child", *map(_with_children, pooled)])
    title = "Tables: the error (1 − AUC, 1 − accuracy or RMSE) at unseen sites, divided by ERM's"
    return Table(title, ["table", *methods], rows)


def run(tables: Settings, changes: experiment.Overrides, out: Path) -> list[Table]:
    methods, cases = pop_subtables(tables, "methods"), pop_cases(tables)
    config = build_config(changes.applied_to(tables), ShortcutsConfig)
    root, saved = experiment.data_root(config.data_dir), experiment.SavedResults(out, {})
    others, on_tables = dict[str, Any](), dict[str, Any]()
    for case in map(cases.__getitem__, changes.chosen(cases, "problem")):
        workspace, by_method = Workspace(), {name: list[Any]() for name in case.methods}
        (on_tables if case.is_table else others)[case.name] = by_method
        for seed in range(config.first_seed, config.first_seed + config.seeds):
            load = functools.cache(functools.partial(_load, case, root, seed, out))
            for method, runs in by_method.items():
                runs.append([])
                for held_out in case.test_domains:
                    say(name := f"{case.name}, {method}, {held_out}, seed {seed}")
                    settings = flatten(methods[method]) | {"test_domain": held_out}
                    # With the settings in the key, a run is repeated if the preset is edited.
                    key = json.dumps([name, case.settings, settings], sort_keys=True)
                    folder = out / "runs" / slug(name)
                    runs[-1].append(saved.once(key, _train_once, load, settings, workspace, folder))
    return [make(r) for make, r in ((_accuracy_table, others), (_error_table, on_tables)) if r]
