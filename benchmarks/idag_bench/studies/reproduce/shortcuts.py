"""`idag reproduce shortcuts`: who walks into a shortcut, and who sees one where there is none."""

import functools
import itertools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import gmean

from idag_bench.output.console import say
from idag_bench.output.table import Table, spread
from idag_bench.runs.frozen import cached_features, pictures
from idag_bench.runs.preparing import Workspace
from idag_bench.runs.train import train
from idag_bench.settings.components import components_of
from idag_bench.settings.config import RunConfig, checked_early, data_options
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.parsing import Given, Settings, flatten
from idag_bench.settings.resolve import read_data, resolve
from idag_bench.studies.reproduce.leaderboard_parts import in_groups
from idag_bench.studies.reproduce.saved_figures import SavedFigures
from idag_bench.studies.reproduce.shortcut_data import MAKERS, UNSEEN, Made
from idag_bench.studies.sweeps.study import slug, table_in
from idag_data import InputError
from idag_jax.backbones.weights import find_weights

_REFERENCE = "erm"


@dataclass(frozen=True, kw_only=True)
class ShortcutsConfig:
    """Holds the experiment's settings, apart from its problems and methods."""

    data_dir: str = ""
    seeds: int = 3
    first_seed: int = 0


@dataclass(frozen=True)
class Problem:
    """One data set with its settings, the domains to hold out in turn, and the methods to run."""

    name: str
    settings: Settings
    test_domains: list[str]
    methods: list[str]
    is_table: bool = False


def problems_of(tables: Settings) -> list[Problem]:
    """Reads `[problems.NAME]`, and makes a problem of each of `[files]` with `[tables]`."""

    def problem(name: str, own: Settings, is_table: bool) -> Problem:
        held, methods = own.pop("test_domains", [UNSEEN]), own.pop("methods", [])
        return Problem(name, flatten(own), held, methods, is_table)

    named, files, common = (table_in(tables, key) for key in ("problems", "files", "tables"))
    return [
        *(problem(name, table_in(named, name), False) for name in list(named)),
        *(problem(name, common | table_in(files, name), True) for name in list(files)),
    ]


def _data(problem: Problem, root: Path, seed: int, out: Path) -> tuple[Settings, Made]:
    settings = problem.settings | {"seed": seed}
    if (name := settings.get("data", "")) in MAKERS:
        return settings | {"data": Given(name)}, MAKERS[name](root, seed)
    if problem.is_table:
        source = root / "tables" / problem.name
        settings["data"] = in_groups(source, str(settings.get("domain")), out / "tables")
    else:
        settings["data_dir"] = root / "mnist"
    settings = checked_early(settings)
    return settings, Made(read_data(settings["data"], data_options(settings)))


def _knowing_the_shortcut(made: Made, config: RunConfig) -> float:
    """Scores a linear discriminant on frozen features, less what the true shortcut moves."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    extractor, parts = ModelSettings.of(config).extractor, made.dataset.domains.values()
    assert extractor
    shape, weights = (config.image_size, config.image_size, 3), find_weights(extractor.source)
    x = np.concatenate(cached_features(extractor, weights, shape, [pictures(e.x) for e in parts]))
    y, seen = np.concatenate([e.y for e in parts]), slice(-len(made.dataset.domains[UNSEEN]))
    count = made.shortcut.max() + 1
    design = np.hstack([np.eye(count)[made.shortcut], np.eye(y.max() + 1)[y]])
    moves = np.linalg.lstsq(design[seen], x[seen])[0][:count]
    directions = np.linalg.svd(moves - moves.mean(0), full_matrices=False)[2][:-1]
    x = x - x @ directions.T @ directions
    model = LinearDiscriminantAnalysis("lsqr", shrinkage=1 / 3).fit(x[seen], y[seen])
    return float(model.score(x[seen.stop :], y[seen.stop :]))


def _figures(
    data: Callable[[], tuple[Settings, Made]], own: Settings, workspace: Workspace, folder: Path
) -> dict[str, Any]:
    """Trains one run. A method skips those of the problem's settings that it does not read."""
    shared, made = data()
    parts = components_of(shared | own)
    skipped = ("steps", "decay_steps") if parts.solver else ()
    shared = {
        key: value for key, value in shared.items() if parts.reads(key) and key not in skipped
    }
    config, dataset = resolve(shared | own, lambda *_: made.dataset)
    result = train(config, dataset, folder, workspace).result
    shutil.rmtree(folder)  # Hundreds of runs' weights would fill a disk.
    scores, ceiling = result["scores"][own["test_domain"]], made.ceiling
    if made.shortcut is not None and parts.algorithm.name == _REFERENCE:
        ceiling = _knowing_the_shortcut(made, config)
    score = {0: "rmse", 2: "auc"}.get(len(dataset.classes), "accuracy")
    return {
        "accuracy": scores.get("accuracy"),
        "error": scores[score] if score == "rmse" else 1 - scores[score],
        "children": (result.get("children") or {}).get("count"),
        "ceiling": ceiling,
    }


Runs = dict[str, list[list[dict[str, Any]]]]
"""Each method's figures, by seed and held-out domain."""


def _with_children(runs: list[list[dict[str, Any]]]) -> str:
    counts = [run["children"] for run in itertools.chain(*runs)]
    return "" if None in counts else f"{np.count_nonzero(counts)} of {len(counts)}"


def _accuracy_table(found: dict[str, Runs]) -> Table:
    def mean(runs: list[list[dict[str, Any]]], key: str) -> str:
        values = [float(np.mean([run[key] for run in seed])) for seed in runs]
        return spread(values, lambda value: f"{100 * value:.1f}")

    rows = []
    for name, methods in found.items():
        rows += [
            [name, m, mean(own, "accuracy"), _with_children(own)] for m, own in methods.items()
        ]
        if (reference := methods.get(_REFERENCE)) and reference[0][0]["ceiling"] is not None:
            rows.append([name, "knowing the shortcut", mean(reference, "ceiling"), ""])
    header = ["data", "method", "unseen, %", "runs with a child"]
    return Table("Accuracy on the unseen domain, with its standard error", header, rows, [], 2)


def _error_table(found: dict[str, Runs]) -> Table:
    def error(runs: list[list[dict[str, Any]]]) -> float:
        return float(np.mean([run["error"] for run in itertools.chain(*runs)]))

    methods = [name for name in next(iter(found.values())) if name != _REFERENCE]
    ratios = [[error(own[m]) / error(own[_REFERENCE]) for m in methods] for own in found.values()]
    pairs = [*zip(found, ratios, strict=True), ("geometric mean", gmean(ratios))]
    rows = [[name, *map("{:.3f}".format, own)] for name, own in pairs]
    every = ([seed for own in found.values() for seed in own[method]] for method in methods)
    rows.append(["runs with a child", *map(_with_children, every)])
    title = "Tables: the error (1 − AUC, 1 − accuracy or RMSE) at unseen sites, over ERM's"
    return Table(title, ["table", *methods], rows)


def run(
    config: ShortcutsConfig,
    problems: list[Problem],
    methods: Settings,
    saved: SavedFigures,
    out: Path,
) -> list[Table]:
    if not config.data_dir:
        raise InputError("Give --data-dir, a folder that holds mnist, PACS and tables.")
    root, found = Path(config.data_dir).expanduser(), dict[str, Runs]()
    for problem in problems:
        runs: Runs = found.setdefault(problem.name, {name: [] for name in problem.methods})
        workspace = Workspace()
        for seed in range(config.first_seed, config.first_seed + config.seeds):
            data = functools.cache(functools.partial(_data, problem, root, seed, out))
            for method, figures in runs.items():
                figures.append([])
                for held in problem.test_domains:
                    say(name := f"{problem.name}, {method}, {held}, seed {seed}")
                    own = flatten(methods[method]) | {"test_domain": held}
                    folder = out / "runs" / slug(name)
                    compute = functools.partial(_figures, data, own, workspace, folder)
                    key = json.dumps([name, problem.settings, own], sort_keys=True)  # Edits count.
                    figures[-1].append(saved.once(key, compute))
    others, tables = ({p.name: found[p.name] for p in problems if p.is_table == k} for k in (0, 1))
    return [make(own) for make, own in ((_accuracy_table, others), (_error_table, tables)) if own]
