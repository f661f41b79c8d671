"""A run or a sweep as a table of text, before any format's markup."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from idag_bench.output.summaries import model_name
from idag_bench.output.table import Number, Score, Table, data_name, warning_notes
from idag_bench.runs.folder import RunFolder
from idag_bench.settings.registry import REFERENCE
from idag_bench.studies.reports.paired import Comparison, Setting, compare
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.selection import RULES, Choice, choose_runs, validation_scores
from idag_bench.studies.sweeps.study import Trial
from idag_data import InputError
from idag_data.errors import choose, listed


def _whole(value: int, style: str = "") -> Number:
    return Number(format(value, style), value)


def run_table(folder: RunFolder, score_name: str | None) -> Table:
    folder.description()
    if not (result := folder.result()):
        raise InputError(f"The run {folder.path} has not finished: repeat its command.")
    if not (result["scores"] or result.get("test_scores")):
        raise InputError(
            f"The run {folder.path} trained on every example, so it has no scores. "
            "`idag fit` estimates them, and so does a --test-domain."
        )
    return replace(result_table(result, score_name), runs={result["algorithm"]: folder})


def result_table(result: dict[str, Any], score_name: str | None) -> Table:
    score = Score(score_name, [result])
    rows: list[list[str]] = []
    tested = None if result["test_domain"] else result.get("test_scores")
    for name, own in (tested or result["scores"]).items():
        bounds = [score.text(v) for v in own["intervals"].get(score.name, ()) if v is not None]
        role = "test" if tested else "unseen" if name == result["test_domain"] else "validation"
        rows.append(
            [name, role, _whole(own["examples"], ","), score.text(score.of(own)), "–".join(bounds)]
        )
    values = [[score.of(own)] for own in (tested or result["scores"]).values()]
    if values:
        rows.append(["average", "", Number(""), score.text(float(np.mean(values))), ""])
        rows.append(["worst", "", Number(""), score.spread(score.worst(values)), ""])
    notes = ["One seed, so there is no spread; the intervals cover the sampling of examples."]
    if result["graph"]:
        notes.append(f"This model's graph has h = {result['graph']['h']:.3g}; 0 is a DAG.")
    notes += warning_notes([result])
    title = f"{result['algorithm']} on {data_name(result['data'])}, {model_name(result)}"
    header = ["domain", "role", "examples", score.title, "95% interval"]
    return Table(title, header, rows, notes, 2)


def _named(kind: str, trials: list[Trial]) -> list[str]:
    groups: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        inner = "" if trial.left_out is None else f" without {trial.left_out}"
        groups[f"{trial.method}, {trial.test_domain}"][trial.seed].append(f"{trial.draw}{inner}")
    return [
        f"{kind}: {cell}, " + "; ".join(f"seed {s} draw {listed(own)}" for s, own in seeds.items())
        for cell, seeds in groups.items()
    ]


def _notes(folder: SweepFolder, runs: list[tuple[Trial, Any]]) -> list[str]:
    absent = [trial for trial, result in runs if not result]
    diverged = [trial for trial in absent if folder.outcome(trial)["diverged"]]
    saw = {
        f"With {trial.test_domain} held out, the views saw {listed(result['views_saw'])}.": None
        for trial, result in runs
        if result and result["views_saw"] and trial.left_out is None
    }
    missing = [trial for trial in absent if trial not in diverged]
    return [*saw, *_named("Missing", missing), *_named("Diverged", diverged)]


def _network_notes(bottlenecks: dict[str, int]) -> list[str]:
    rows = defaultdict(list)
    for method, width in bottlenecks.items():
        rows[f"a bottleneck of {width}" if width else "no bottleneck"].append(method)
    each = "; ".join(f"{network} for {', '.join(names)}" for network, names in rows.items())
    return [f"The rows differ in their networks: {each}."] if len(rows) > 1 else []


def _range(counts: Iterable[int], noun: str) -> str:
    low, *_, high = sorted(counts) * 2
    return f"{low if low == high else f'{low} to {high}'} {noun}{'s' if high > 1 else ''}"


def _p_value(p: float) -> Number:
    return Number("undefined" if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}", p)


def _tests_table(title: str, found: list[Comparison], score: Score, by_seed: bool) -> Table:
    rows: list[list[str]] = [
        [
            each.method,
            each.baseline,
            score.spread(each.differences),
            _whole(each.pairs),
            _whole(len(each.differences)),
            _whole(sum(score.sign * difference > 0 for difference in each.differences)),
            _p_value(each.p),
            _p_value(each.adjusted_p),
        ]
        for each in found
    ]
    unit = (
        "The unit is the seed, so this says nothing of other domains or other test examples."
        if by_seed
        else "The unit is the domain, with its seeds averaged. The domains' runs share training "
        "data, so p is approximate."
    )
    notes = [
        f"Two-sided t-tests on runs paired by held-out domain and seed. {unit}",
        "A difference is mean ± standard error over the units, and "
        f"{'above' if score.sign > 0 else 'below'} 0 favours the method. "
        f"Holm's p allows for {_range([len(found)], 'comparison')}.",
    ]
    units = "seeds" if by_seed else "domains"
    header = ["method", "against", "difference", "pairs", units, "ahead in", "p", "Holm's p"]
    return Table(f"{title}, against ERM", header, rows, notes, 2)


def _against_erm(
    title: str, runs: list[tuple[Trial, Any]], chosen: Iterable[Choice], score: Score
) -> Table | None:
    """Tests against the row named `erm`, or else the first that runs that algorithm."""
    results = {trial.folder: result for trial, result in runs if result}
    scores: dict[str, dict[Setting, float]] = {trial.method: {} for trial, _ in runs}
    for trial, own in chosen:
        trained = frozenset(results[trial.folder]["train_domains"])
        scores[trial.method][Setting(trial.test_domain, trained, trial.seed)] = score.of(own)
    running = {t.method for t, result in runs if result and result.get("algorithm") == REFERENCE}
    baselines = [name for name in scores if name.lower() == REFERENCE]
    baselines += [name for name in scores if name in running]
    by_seed = len({trial.test_domain for trial, _ in runs}) == 1
    found = compare(scores, baselines, "seed" if by_seed else "test_domain")
    return _tests_table(title, found, score, by_seed) if found else None


def sweep_table(folder: SweepFolder, rule_name: str | None, score_name: str | None) -> Table:
    description, runs = folder.description(), [(t, folder.result(t)) for t in folder.trials()]
    rule: Any = choose(rule_name or description["selection"], RULES, "selection")
    if rule != "leave-one-domain-out":
        runs = [run for run in runs if run[0].left_out is None]
    elif all(trial.left_out is None for trial, _ in runs):
        raise InputError(f"That takes more runs: repeat the sweep with --selection {rule}.")
    score, chosen = Score(score_name, (result for _, result in runs)), choose_runs(rule, runs)
    planned: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
    for trial, _ in runs:
        planned[trial.method][trial.test_domain][trial.seed].add(trial.draw)
    domains = list(dict.fromkeys(trial.test_domain for trial, _ in runs))

    rows, shown = [], {}
    for method, own in planned.items():
        cells = {
            name: {s: chosen[method, name, s] for s in seeds if (method, name, s) in chosen}
            for name, seeds in own.items()
        }
        values = {name: [score.of(c.scores) for c in cell.values()] for name, cell in cells.items()}
        whole = set.intersection(*map(set, cells.values()))
        means = [float(np.mean([score.of(c[s].scores) for c in cells.values()])) for s in whole]
        worst = score.worst(list(values.values())) if all(values.values()) else []
        by_domain = (score.spread(values[name]) if name in own else Number("–") for name in domains)
        rows.append([method, *by_domain, score.spread(means), score.spread(worst)])
        for name, cell in cells.items():
            for trial, _ in list(cell.values())[:1]:
                title = f"{method}, {name} held out: seed {trial.seed}, draw {trial.draw}"
                shown[title] = folder.run(trial)

    # An average or a worst over only some of the domains is no rival to one over them all.
    complete = [row for row in rows if len(planned[row[0]]) == len(domains)]
    for at in range(1, len(domains) + 3):
        score.mark_best(row[at] for row in (rows if at <= len(domains) else complete))

    cells_ = [seeds for own in planned.values() for seeds in own.values()]
    searched = {trial.method for trial in folder.trained()} & planned.keys()
    counts = (len(d) for m in searched for seeds in planned[m].values() for d in seeds.values())
    draws = _range(counts, "draw")
    spread = "mean ± standard error" if max(map(len, cells_)) > 1 else "no spread"
    notes = [
        f"Selection: {RULES[rule]}, among {draws}. {_range(map(len, cells_), 'seed')}: {spread}.",
        *_network_notes(description["bottlenecks"]),
        *_notes(folder, runs),
        *warning_notes(result for trial, result in runs if trial.left_out is None),
    ]
    title = f"{data_name(description['data'])}: {score.title} on the held-out domain"
    title += " (oracle selection)" if rule == "oracle" else ""
    header = ["method", *domains, "average", "worst"]
    tests = _against_erm(title, runs, chosen.values(), score)
    return Table(title, header, rows, notes, 1, shown, against_erm=tests)


def every_run(folder: SweepFolder, score_name: str | None) -> Table:
    """Lists every configuration that was scored, whether or not it was selected."""
    runs = [(trial, result) for trial in folder.trials() if (result := folder.result(trial))]
    score, rows = Score(score_name, (result for _, result in runs)), []
    for trial, result in runs:
        seen = list(map(score.of, validation_scores(result["scores"], result).values()))
        rows.append(
            [
                *(trial.method, trial.test_domain, trial.left_out or ""),
                " ".join(f"{key}={value}" for key, value in trial.drawn.items()),
                *map(_whole, (trial.seed, trial.draw, result["step"])),
                score.text(float(np.mean(seen or [math.nan]))),
                score.text(score.of(result["scores"][result["test_domain"]])),
            ]
        )
    header = [
        "method",
        "held out",
        "left out",
        "drawn",
        "seed",
        "draw",
        "step",
        "validation",
        "test",
    ]
    notes = warning_notes(result for trial, result in runs if trial.left_out is None)
    return Table(f"Every run: {score.title}", header, rows, notes, 4)
