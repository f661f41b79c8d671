"""A fit's findings as tables and sentences. docs/formats.md describes `fit.json`."""

from typing import Any

import numpy as np

from idag_bench.applied.fitting.columns import ALIKE, SIGN, STRENGTH
from idag_bench.applied.fitting.cross_validation import MIN_SITE_ROWS
from idag_bench.applied.fitting.references import COMPONENTS, MEAN
from idag_bench.output.table import Number, Score, Table, data_name, warning_notes
from idag_bench.runs.folder import RunFolder
from idag_data.errors import listed
from idag_data.versioned import read_versioned

FORMAT_VERSION = 1

Findings = dict[str, Any]

_MIN_IMPORTANCE = 0.02
_MAX_COLUMNS = 15


def read_findings(folder: RunFolder) -> Findings:
    """Reads `fit.json`, and adds the `warnings` of the run."""
    findings = read_versioned(folder.findings, FORMAT_VERSION, "sites", "a fit")
    return findings | {"warnings": (folder.result() or {}).get("warnings")}


def counted_scores(sites: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns each model's scores at the sites that count."""
    counted = [site["scores"] for site in sites if site["counted"]]
    return {name: np.array([site[name] for site in counted]) for name in sites[0]["scores"]}


def mean_coverage(sites: list[dict[str, Any]]) -> float:
    """Averages, over the sites that count, the share of labels within their set or interval."""
    shares = np.array([site["covered"] for site in sites if site["counted"]], float)
    return float(shares.mean())


def _comparison(values: dict[str, Any], score: Score) -> str:
    """Says how the method, which comes first in `values`, compares with the best reference."""
    (name, ours), *others = values.items()
    sign = -1 if score.name == "rmse" else 1
    best, theirs = max(others, key=lambda other: sign * other[1].mean())
    our_mean, their_mean = score.text(ours.mean()), score.text(theirs.mean())
    ahead = sign * (ours - theirs)
    if our_mean == their_mean:
        return f"It ties with {best}, at {our_mean}."
    if ahead.mean() > 0:
        return (
            f"It beats all three references. The best of them is {best}, at {their_mean}, and "
            f"{name} is ahead of it at {(ahead > 0).sum()} of {len(ours)} sites."
        )
    advice = " These columns say little about a new site." * (best == MEAN)
    return (
        f"{best.capitalize() if best == MEAN else best} wins here: {their_mean} against "
        f"{our_mean}, and ahead at {(ahead < 0).sum()} of {len(ours)} sites.{advice}"
    )


def _how_left_out(findings: Findings) -> str:
    domains, folds = findings["domains"], findings["folds"]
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


def summary_table(findings: Findings) -> Table:
    """Tabulates the score to expect at a new site, beside the references'."""
    score, sites = Score(findings["score"], []), findings["sites"]
    values, names = counted_scores(sites), [site["site"] for site in sites if site["counted"]]
    title = f"{data_name(findings['data'])}: {score.title} to expect at a new site"
    header = ["model", "worst site", "mean", "spread", "worst"]
    rows: list[list[str]] = []
    for name, scores in values.items():
        worst = int(scores.argmax() if score.name == "rmse" else scores.argmin())
        spread = scores.std(ddof=1) if len(scores) > 1 else np.nan
        rows.append([name, names[worst], *map(score.text, (scores.mean(), spread, scores[worst]))])
    for at in (2, 4):  # The mean and the worst.
        score.mark_best(row[at] for row in rows)
    name, worst_site, mean, spread, at_worst = rows[0]
    expected = f"Expect {score.title.removesuffix(' in %')} {mean}{'%' * ('%' in score.title)}"
    varies = f", give or take {spread} between sites. Its worst site is {worst_site}, at {at_worst}"
    notes = [
        f"{expected} from {name}{varies if len(names) > 1 else f', going by {worst_site} alone'}.",
        _comparison(values, score),
    ]
    if findings["shortcuts"]:
        notes.append(
            f"The references use {listed(findings['shortcuts'])}, which looks like a shortcut. "
            "That flatters them at these sites, and they will fail at one where it reverses."
        )
    if np.isfinite(covered := mean_coverage(sites)):
        kind = "sets" if findings["classes"] else "intervals"
        notes.append(
            f"Its {findings['coverage']:.0%} {kind} held the label for {covered:.1%} of rows."
        )
    notes.append(_how_left_out(findings))
    if (copies := findings.get("copies")) and copies["dropped"]:
        notes.append(
            f"{copies['dropped']:,} rows have a copy or a near-copy at another site, and did not "
            "train while that site was left out."
        )
    elif copies and copies["rows"]:
        notes.append(
            f"{copies['rows']:,} rows have copies or near-copies, and were left out with them."
        )
    if others := [site["site"] for site in sites if not site["counted"]]:
        why = f"under {MIN_SITE_ROWS} rows" + " or one class" * (score.name == "auc")
        notes.append(f"Trained on but not counted here, having {why}: {listed(others)}.")
    if not findings["columns"]:
        notes.append(f"Boosting is given the features' first {COMPONENTS} principal components.")
    return Table(title, header, rows, [*notes, *warning_notes([findings])], 2)


def sites_table(findings: Findings) -> Table:
    """Tabulates every model's score at each site."""
    score, sites = Score(findings["score"], []), findings["sites"]
    rows: list[list[str]] = [
        [
            site["site"],
            Number(f"{site['rows']:,}", site["rows"]),
            *(score.text(np.nan if v is None else v) for v in site["scores"].values()),
            "" if site["covered"] is None else f"{site['covered']:.0%}",
        ]
        for site in sites
    ]
    header = ["site", "rows", *sites[0]["scores"], "covered"]
    return Table(f"{score.title} at each site, when it was left out", header, rows)


def leading_columns(findings: Findings) -> list[dict[str, Any]]:
    """Returns the shortcuts, the columns that matter, and then any others that change sign."""
    columns = findings["columns"]
    shortcuts = [column for column in columns if column["column"] in findings["shortcuts"]]
    matter = [column for column in columns if column["importance"] >= _MIN_IMPORTANCE]
    flip = [column for column in columns if column["behaviour"] == SIGN]
    chosen = {column["column"]: column for column in (*shortcuts, *matter, *flip)}
    return list(chosen.values())[:_MAX_COLUMNS]


def _slope_text(column: dict[str, Any]) -> str:
    """Returns the sites' pooled slope or, if they differ, the range of the well-measured ones."""
    slopes, errors = np.reshape([*column["slopes"].values()], (-1, 2)).T
    if not len(slopes):
        return ""
    if column["behaviour"] not in (STRENGTH, SIGN):
        return f"{np.average(slopes, weights=errors**-2):+.2f}"
    slopes = slopes[errors <= 3 * np.median(errors)]
    return f"{slopes.min():+.2f} to {slopes.max():+.2f}"


def slope_class(findings: Findings) -> str:
    """Names the class that a positive slope favours. Of three or more, each column has its own."""
    classes = findings["classes"]
    return f"class {classes[1]}" if len(classes) == 2 else "the class named beside it"


def columns_table(findings: Findings, every: bool = False) -> Table:
    """Tabulates the leading columns, or `every` one, with their importance and slopes."""
    leading = leading_columns(findings)
    shown = findings["columns"] if every else leading
    rows = [
        [
            column["column"],
            column["behaviour"] + ", a shortcut" * (column["column"] in findings["shortcuts"]),
            f"{column['importance']:.0%}",
            _slope_text(column),
            *([column["class"] if column["slopes"] else ""] if findings["classes"] else []),
        ]
        for column in shown
    ]
    notes = []
    for kind, words in ((ALIKE, "Act alike"), (STRENGTH, "Change strength"), (SIGN, "Change sign")):
        if names := [column["column"] for column in leading if column["behaviour"] == kind]:
            notes.append(f"{words} from site to site: {', '.join(names)}.")
    if names := [column["column"] for column in shown if column.get("unconverged")]:
        notes.append(f"At some sites, the slope's fit hit its iteration limit: {listed(names)}.")
    unit = "deviations of the label"
    if classes := findings["classes"]:
        against = classes[0] if len(classes) == 2 else "all the others"
        unit = f"log odds of {slope_class(findings)} against {against}"
    notes.append(
        "Importance is a column's share of the rise in left-out loss when it is shuffled. A slope "
        f"is in {unit}, for one deviation of the column's rank, given the other columns. A column "
        "with no clear trend may still matter, as a curve."
    )
    title = "Every column" if every else "The columns that matter, or change sign"
    header = ["column", "between sites", "importance", "slope", *["toward class"] * bool(classes)]
    return Table(title, header, rows, notes, 2)
