"""A fit's findings as tables and sentences. docs/formats.md describes `fit.json`."""

from typing import Any

import numpy as np

from idag_bench.applied.fitting.columns import ALIKE, SIGN, STRENGTH
from idag_bench.applied.fitting.outer import LEAST_ROWS
from idag_bench.applied.fitting.references import COMPONENTS, MEAN
from idag_bench.output.table import Number, Score, Table, data_name, warning_notes
from idag_bench.runs.folder import RunFolder
from idag_data.errors import listed
from idag_data.versioned import read_versioned

FORMAT_VERSION = 1

Findings = dict[str, Any]

_LEAST_IMPORTANCE = 0.02
_MOST_COLUMNS = 15


def read_findings(folder: RunFolder) -> Findings:
    """Reads `fit.json`, and adds the `warnings` of the run."""
    found = read_versioned(folder.findings, FORMAT_VERSION, "sites", "a fit")
    return found | {"warnings": (folder.result() or {}).get("warnings")}


def counted_scores(sites: list[dict[str, Any]]) -> dict[str, Any]:
    """Gives each model's scores at the sites that count."""
    counted = [each["scores"] for each in sites if each["counted"]]
    return {name: np.array([each[name] for each in counted]) for name in sites[0]["scores"]}


def mean_coverage(sites: list[dict[str, Any]]) -> float:
    shares = np.array([each["covered"] for each in sites if each["counted"]], float)
    return float(shares.mean())


def _comparison(values: dict[str, Any], score: Score) -> str:
    (name, own), *others = values.items()
    sign = -1 if score.name == "rmse" else 1
    best, theirs = max(others, key=lambda other: sign * other[1].mean())
    mine, its, ahead = score.text(own.mean()), score.text(theirs.mean()), sign * (own - theirs)
    if mine == its:
        return f"It ties with {best}, at {mine}."
    if ahead.mean() > 0:
        return (
            f"It beats all three references. The best of them is {best}, at {its}, and {name} is "
            f"ahead of it at {(ahead > 0).sum()} of {len(own)} sites."
        )
    advice = " These columns say little about a new site." * (best == MEAN)
    return (
        f"{best.capitalize() if best == MEAN else best} wins here: {its} against {mine}, "
        f"and ahead at {(ahead < 0).sum()} of {len(own)} sites.{advice}"
    )


def _method(found: Findings) -> str:
    domains, folds = found["domains"], found["folds"]
    if domains == 1:
        return (
            f"There is one site, so these are {folds} random parts of it, and say nothing of "
            "another site. Name the sites with --domain."
        )
    how = "in turn" if folds == domains else f"in {folds} groups"
    return (
        f"The {domains} sites were left out {how}, and had no part in any choice. The final model "
        "trains on all of them."
    )


def summary_table(found: Findings) -> Table:
    """Tabulates the score to expect at a new site, beside the references'."""
    score, sites = Score(found["score"], []), found["sites"]
    values, names = counted_scores(sites), [each["site"] for each in sites if each["counted"]]
    title = f"{data_name(found['data'])}: {score.title} to expect at a new site"
    header = ["model", "worst site", "mean", "spread", "worst"]
    rows: list[list[str]] = []
    for name, own in values.items():
        worst = int(own.argmax() if score.name == "rmse" else own.argmin())
        spread = own.std(ddof=1) if len(own) > 1 else np.nan
        rows.append([name, names[worst], *map(score.text, (own.mean(), spread, own[worst]))])
    for at in (2, 4):  # The mean and the worst.
        score.mark_best(row[at] for row in rows)
    name, site, mean, spread, least = rows[0]
    expected = f"Expect {score.title.removesuffix(' in %')} {mean}{'%' * ('%' in score.title)}"
    varies = f", give or take {spread} between sites. Its worst site is {site}, at {least}"
    notes = [
        f"{expected} from {name}{varies if len(names) > 1 else f', going by {site} alone'}.",
        _comparison(values, score),
    ]
    if found["shortcuts"]:
        notes.append(
            f"The references use {listed(found['shortcuts'])}, which looks like a shortcut. That "
            "flatters them at these sites, and they will fail at one where it reverses."
        )
    if np.isfinite(covered := mean_coverage(sites)):
        kind = "sets" if found["classes"] else "intervals"
        notes.append(
            f"Its {found['coverage']:.0%} {kind} held the label for {covered:.1%} of rows."
        )
    notes.append(_method(found))
    if (copies := found.get("copies")) and copies["dropped"]:
        notes.append(
            f"{copies['dropped']:,} rows have a copy or a near-copy at another site, and did not "
            "train while that site was left out."
        )
    elif copies and copies["rows"]:
        notes.append(
            f"{copies['rows']:,} rows have copies or near-copies, and were left out with them."
        )
    if others := [each["site"] for each in sites if not each["counted"]]:
        why = f"under {LEAST_ROWS} rows" + " or one class" * (score.name == "auc")
        notes.append(f"Trained on but not counted here, having {why}: {listed(others)}.")
    if not found["columns"]:
        notes.append(f"Boosting is given the features' first {COMPONENTS} principal components.")
    return Table(title, header, rows, [*notes, *warning_notes([found])], 2)


def sites_table(found: Findings) -> Table:
    score, sites = Score(found["score"], []), found["sites"]
    rows: list[list[str]] = [
        [
            each["site"],
            Number(f"{each['rows']:,}", each["rows"]),
            *(score.text(np.nan if v is None else v) for v in each["scores"].values()),
            "" if each["covered"] is None else f"{each['covered']:.0%}",
        ]
        for each in sites
    ]
    header = ["site", "rows", *sites[0]["scores"], "covered"]
    return Table(f"{score.title} at each site, when it was left out", header, rows)


def leading_columns(found: Findings) -> list[dict[str, Any]]:
    """Gives the shortcuts, the columns that matter, and then any others that change sign."""
    columns = found["columns"]
    shortcuts = [each for each in columns if each["column"] in found["shortcuts"]]
    matter = [each for each in columns if each["importance"] >= _LEAST_IMPORTANCE]
    flip = [each for each in columns if each["behaviour"] == SIGN]
    chosen = {each["column"]: each for each in (*shortcuts, *matter, *flip)}
    return list(chosen.values())[:_MOST_COLUMNS]


def _slopes(column: dict[str, Any]) -> str:
    """Gives the sites' pooled slope or, if they differ, the range of the well-measured ones."""
    slopes, errors = np.reshape([*column["slopes"].values()], (-1, 2)).T
    if not len(slopes):
        return ""
    if column["behaviour"] not in (STRENGTH, SIGN):
        return f"{np.average(slopes, weights=errors**-2):+.2f}"
    slopes = slopes[errors <= 3 * np.median(errors)]
    return f"{slopes.min():+.2f} to {slopes.max():+.2f}"


def slope_class(found: Findings) -> str:
    """Names the class that a positive slope favours. Of three or more, each column has its own."""
    classes = found["classes"]
    return f"class {classes[1]}" if len(classes) == 2 else "the class named beside it"


def columns_table(found: Findings, every: bool = False) -> Table:
    leading = leading_columns(found)
    shown = found["columns"] if every else leading
    rows = [
        [
            each["column"],
            each["behaviour"] + ", a shortcut" * (each["column"] in found["shortcuts"]),
            f"{each['importance']:.0%}",
            _slopes(each),
            *([each["class"] if each["slopes"] else ""] if found["classes"] else []),
        ]
        for each in shown
    ]
    notes = []
    for kind, words in ((ALIKE, "Act alike"), (STRENGTH, "Change strength"), (SIGN, "Change sign")):
        if names := [each["column"] for each in leading if each["behaviour"] == kind]:
            notes.append(f"{words} from site to site: {', '.join(names)}.")
    unit = "deviations of the label"
    if classes := found["classes"]:
        against = classes[0] if len(classes) == 2 else "all the others"
        unit = f"log odds of {slope_class(found)} against {against}"
    notes.append(
        "Importance is a column's share of the rise in left-out loss when it is shuffled. A slope "
        f"is in {unit}, for one deviation of the column's rank, given the other columns. A column "
        "with no clear trend may still matter, as a curve."
    )
    title = "Every column" if every else "The columns that matter, or change sign"
    header = ["column", "between sites", "importance", "slope", *["toward class"] * bool(classes)]
    return Table(title, header, rows, notes, 2)
