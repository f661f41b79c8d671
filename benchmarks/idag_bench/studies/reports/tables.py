"""Builds the table of a run or a sweep, as text with no format's markup."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from idag_bench.applied.fitting import findings, page
from idag_bench.output.summaries import describe_selection
from idag_bench.output.table import Number, Score, Table, data_name, warning_notes
from idag_bench.runs.folder import RunFolder
from idag_bench.settings.registry import REFERENCE
from idag_bench.studies.reports.paired import PairKey, compare
from idag_bench.studies.sweeps.folder import Result, Results, SweepFolder
from idag_bench.studies.sweeps.selection import RULES, SelectedRun, select_runs, validation_scores
from idag_bench.studies.sweeps.trials import DiwaAverage, SweepTrial, group_by
from idag_data.errors import InputError, choose, listed


def _integer(value: int, style: str = "") -> Number:
    return Number(format(value, style), value)


def _p_value(p: float) -> Number:
    return Number("undefined" if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}", p)


def _count_range(counts: Iterable[int], noun: str) -> str:
    """Returns, for example, "1 seed" or "2 to 3 seeds"."""
    low, *_, high = sorted(counts) * 2
    return f"{low if low == high else f'{low} to {high}'} {noun}{'s' if high > 1 else ''}"


def result_table(result: Result, score_name: str | None) -> Table:
    """Returns one run's scores by domain."""
    score, rows = Score(score_name, [result]), list[list[str]]()
    tested = None if result["test_domain"] else result.get("test_scores")
    for name, scores in (by_domain := tested or result["scores"]).items():
        bounds = [score.text(v) for v in scores["intervals"].get(score.name, ()) if v is not None]
        role = "test" if tested else "unseen" if name == result["test_domain"] else "validation"
        examples = _integer(scores["examples"], ",")
        rows.append([name, role, examples, score.text(score.of(scores)), "–".join(bounds)])
    if values := [[score.of(scores)] for scores in by_domain.values()]:
        rows.append(["average", "", Number(""), score.text(float(np.mean(values))), ""])
        rows.append(["worst", "", Number(""), score.spread(score.worst(values)), ""])
    notes = ["One seed, so there is no spread; the intervals cover the sampling of examples."]
    if result["graph"]:
        notes.append(f"This model's graph has h = {result['graph']['h']:.3g}; 0 is a DAG.")
    title = f"{result['algorithm']} on {data_name(result['data'])}, {describe_selection(result)}"
    header = ["domain", "role", "examples", score.title, "95% interval"]
    return Table(title, header, rows, notes + warning_notes([result]), 2)


def _run_table(folder: RunFolder, score_name: str | None) -> Table:
    if folder.findings.exists():  # `idag fit` made it.
        found = findings.read_findings(folder)
        choose(score_name or found["score"], [found["score"]], "score")
        return replace(findings.summary_table(found), page=lambda: page.html(found))
    folder.description()  # It refuses another program's folder, or a newer release's.
    if not (result := folder.result()):
        raise InputError(f"The run {folder.path} has not finished: repeat its command.")
    if not (result["scores"] or result.get("test_scores")):
        raise InputError(
            f"The run {folder.path} trained on every example, so it has no scores. "
            "`idag fit` estimates them, and so does a --test-domain."
        )
    return replace(result_table(result, score_name), runs={result["algorithm"]: folder})


def _trial_notes(heading: str, trials: list[SweepTrial]) -> Iterable[str]:
    """Yields a note for each method and test domain, which lists its trials by seed and draw."""

    def draws(same_seed: list[SweepTrial]) -> str:
        suffixes = ("" if t.left_out is None else f" without {t.left_out}" for t in same_seed)
        return listed(f"{t.draw}{s}" for t, s in zip(same_seed, suffixes, strict=True))

    for (method, domain), group in group_by(trials, lambda trial: trial.cell[:2]).items():
        seeds = group_by(group, lambda trial: trial.seed).items()
        listing = "; ".join(f"seed {seed} draw {draws(same)}" for seed, same in seeds)
        yield f"{heading}: {method}, {domain}, {listing}"


def _sweep_notes(folder: SweepFolder, rule: str, runs: Results) -> list[str]:
    """Returns the notes on the selection, the networks, the views, absent runs and the data."""
    scored = [(trial, result) for trial, result in runs if trial.left_out is None]
    draws = Counter(t.cell for t, _ in scored if not isinstance(t, DiwaAverage)).values()
    seeds = Counter(cell[:2] for cell in {trial.cell for trial, _ in scored}).values()
    notes = [
        f"Selection: {RULES[rule]}, among {_count_range(draws, 'draw')}. "
        f"{_count_range(seeds, 'seed')}: "
        f"{'mean ± standard error' if max(seeds) > 1 else 'no spread'}."
    ]
    if folder.description()["domainbed"]:
        notes.append(
            "DomainBed's protocol: a score leaves out the test domain's validation share, and ± "
            "takes the deviation with n, not n − 1."
        )
    bottlenecks = folder.description()["bottlenecks"]
    if len(by_width := group_by(bottlenecks, bottlenecks.get)) > 1:
        networks = (
            f"{f'a bottleneck of {width}' if width else 'no bottleneck'} for {', '.join(methods)}"
            for width, methods in by_width.items()
        )
        notes.append(f"The rows differ in their networks: {'; '.join(networks)}.")
    notes += dict.fromkeys(
        f"With {trial.test_domain} held out, the views saw {listed(result['views_saw'])}."
        for trial, result in scored
        if result and result["views_saw"]
    )
    absent = group_by((trial for trial, result in runs if not result), folder.has_diverged)
    notes += _trial_notes("Missing", absent.get(False, []))
    notes += _trial_notes("Diverged", absent.get(True, []))
    return notes + warning_notes(result for _, result in scored)


def _against_erm(
    title: str, runs: Results, selected: Iterable[SelectedRun], score: Score
) -> Table | None:
    """Returns paired t-tests against the row named `erm`, or else the first row that runs ERM."""
    results = {trial.folder: result for trial, result in runs if result}
    scores: dict[str, dict[PairKey, float]] = {trial.method: {} for trial, _ in runs}
    for trial, tested in selected:
        trained = frozenset(results[trial.folder]["train_domains"])
        scores[trial.method][PairKey(trial.test_domain, trained, trial.seed)] = score.of(tested)
    run_erm = {t.method for t, result in runs if result and result.get("algorithm") == REFERENCE}
    baselines = [name for name in scores if name.lower() == REFERENCE]
    baselines += [name for name in scores if name in run_erm]
    by_seed = len({trial.test_domain for trial, _ in runs}) == 1
    rows: list[list[str]] = []
    for test in compare(scores, baselines, "seed" if by_seed else "test_domain"):
        ahead = sum(score.sign * difference > 0 for difference in test.differences)
        counts = map(_integer, (test.pairs, len(test.differences), ahead))
        numbers = *counts, _p_value(test.p), _p_value(test.adjusted_p)
        rows.append([test.method, test.baseline, score.spread(test.differences), *numbers])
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
        f"Holm's p allows for {_count_range([len(rows)], 'comparison')}.",
    ]
    units = "seeds" if by_seed else "domains"
    header = ["method", "against", "difference", "pairs", units, "ahead in", "p", "Holm's p"]
    return Table(f"{title}, against ERM", header, rows, notes, 2) if rows else None


def _method_cells(score: Score, domains: list[str], by_domain: dict[str, Any]) -> list[Number]:
    """Returns a row's cells, from its scores by held-out domain and seed.

    The average counts only the seeds that have finished in all of the row's domains.
    """
    values = {name: list(by_seed.values()) for name, by_seed in by_domain.items()}
    seeds = set.intersection(*map(set, by_domain.values()))
    means = [float(np.mean([by_seed[seed] for by_seed in by_domain.values()])) for seed in seeds]
    worst = score.worst(list(values.values())) if all(values.values()) else []
    cells = (score.spread(values[name]) if name in values else Number("–") for name in domains)
    return [*cells, score.spread(means), score.spread(worst)]


def sweep_table(folder: SweepFolder, rule_name: str | None, score_name: str | None) -> Table:
    """Returns each method's scores by held-out domain, over the draws that the rule selects."""
    description, runs = folder.description(), folder.results()
    rule: Any = choose(rule_name or description["selection"], RULES, "selection")
    if rule != "leave-one-domain-out":
        runs = [run for run in runs if run[0].left_out is None]
    elif all(trial.left_out is None for trial, _ in runs):
        raise InputError(f"That takes more runs: repeat the sweep with --selection {rule}.")
    results, domainbed = [result for _, result in runs], description["domainbed"]
    score = Score(score_name, results, ddof=0 if domainbed else 1)
    selected = select_runs(rule, runs, domainbed)
    domains = list(dict.fromkeys(trial.test_domain for trial, _ in runs))

    rows, complete, shown = list[list[str]](), [], {}
    cells = dict.fromkeys(trial.cell for trial, _ in runs)
    for method, method_cells in group_by(cells, lambda cell: cell[0]).items():
        by_domain = {}
        for name, group in group_by(method_cells, lambda cell: cell[1]).items():
            finished = [selected[cell] for cell in group if cell in selected]
            by_domain[name] = {trial.seed: score.of(scores) for trial, scores in finished}
            for trial, _ in finished[:1]:
                title = f"{method}, {name} held out: seed {trial.seed}, draw {trial.draw}"
                shown[title] = folder.run(trial)
        rows.append([method, *_method_cells(score, domains, by_domain)])
        if len(by_domain) == len(domains):
            complete.append(rows[-1])
    # Only the rows that cover every domain compete for the average and the worst.
    for column in range(1, len(domains) + 3):
        score.mark_best(row[column] for row in (rows if column <= len(domains) else complete))

    title = f"{data_name(description['data'])}: {score.title} on the held-out domain"
    title += " (oracle selection)" if rule == "oracle" else ""
    header, notes = ["method", *domains, "average", "worst"], _sweep_notes(folder, rule, runs)
    tests = _against_erm(title, runs, selected.values(), Score(score_name, results))
    return Table(title, header, rows, notes, 1, shown, against_erm=tests)


def _trials_table(folder: SweepFolder, score_name: str | None) -> Table:
    """Returns a row for every finished trial, whether or not it was selected."""
    runs = [(trial, result) for trial, result in folder.results() if result]
    score, rows = Score(score_name, (result for _, result in runs)), []
    for trial, result in runs:
        drawn = " ".join(f"{key}={value}" for key, value in trial.drawn.items())
        seen = list(map(score.of, validation_scores(result["scores"], result).values()))
        scores = np.mean(seen or [math.nan]), score.of(result["scores"][result["test_domain"]])
        names = trial.method, trial.test_domain, trial.left_out or "", drawn
        numbers = map(_integer, (trial.seed, trial.draw, result["step"]))
        rows.append([*names, *numbers, *(score.text(float(value)) for value in scores)])
    header = ["method", "held out", "left out", "drawn", "seed", "draw", "step"]
    notes = warning_notes(result for trial, result in runs if trial.left_out is None)
    return Table(f"Every run: {score.title}", [*header, "validation", "test"], rows, notes, 4)


def table_of(
    path: Path, selection: str | None = None, score: str | None = None, every_run: bool = False
) -> Table:
    """Returns the table of the run or the sweep in a folder."""
    if (sweep := SweepFolder(path)).manifest.exists():
        return _trials_table(sweep, score) if every_run else sweep_table(sweep, selection, score)
    if not (path / "config.json").exists():
        raise InputError(f"{path} is neither a run nor a sweep.")
    if selection or every_run:
        raise InputError(f"--selection and --every-run are for a sweep, and {path} is one run.")
    return _run_table(RunFolder(path), score)
