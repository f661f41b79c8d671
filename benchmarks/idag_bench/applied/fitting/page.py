"""A fit's findings as one HTML page, with plots."""

from html import escape

import numpy as np
from matplotlib.figure import Figure

from idag_bench.applied.explaining.page import sections
from idag_bench.applied.fitting import findings as tables
from idag_bench.applied.fitting.columns import SIGN, STRENGTH
from idag_bench.applied.fitting.findings import Findings
from idag_bench.output.figures import new_figure
from idag_bench.output.pages import grid, page, picture
from idag_bench.output.table import Score, Table

_MAX_SITES_SHOWN = 45
_LONGEST_NAME = 28
_COLOURS = {SIGN: "C3", STRENGTH: "C1"}


def _shorten(names: list[str]) -> list[str]:
    return [n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 1] + "…" for n in names]


def _scores_figure(findings: Findings) -> Figure:
    sites = sorted(findings["sites"], key=lambda site: -site["rows"])[:_MAX_SITES_SHOWN]
    figure = new_figure(12, max(3.6, 1 + 0.2 * len(sites)))
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    styles = zip(sites[0]["scores"], "o|sx", ("C0", "grey", "C2", "C1"), strict=True)
    for name, marker, colour in styles:
        values = np.array([site["scores"][name] for site in sites], float)
        left.plot(values, range(len(sites)), marker, color=colour, label=name, alpha=0.8)
    names = _shorten([site["site"] for site in sites])
    left.set_yticks(range(len(sites)), names, parse_math=False, size=8)
    left.set(title="Each site, when it was left out", ylim=(len(sites) - 0.5, -0.5))
    left.set_xlabel(Score(findings["score"], []).title.removesuffix(" in %"))
    left.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower left", ncols=4, frameon=False)
    predicted, observed = np.transpose(findings["reliability"])
    right.plot(*[[min(*predicted, *observed), max(*predicted, *observed)]] * 2, ":", color="grey")
    right.plot(predicted, observed, "o-")
    words = {"rmse": "label", "auc": "share of the second class", "accuracy": "share right"}
    right.set(title="Calibration on left-out rows", xlabel="predicted")
    right.set_ylabel(f"observed {words[findings['score']]}")
    return figure


def _columns_figure(findings: Findings) -> Figure:
    columns = tables.leading_columns(findings)
    figure = new_figure(12, 1.2 + 0.35 * len(columns))
    bars, slopes = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
    colours = [_COLOURS.get(column["behaviour"], "C0") for column in columns]
    percents = [100 * column["importance"] for column in columns]
    bars.barh(range(len(columns)), percents, color=colours)
    bars.set_yticks(range(len(columns)), _shorten([c["column"] for c in columns]), parse_math=False)
    bars.set(title="Importance, %", ylim=(len(columns) - 0.5, -0.5))
    for row, (column, colour) in enumerate(zip(columns, colours, strict=True)):
        values, errors = np.reshape([*column["slopes"].values()], (-1, 2)).T
        places = row + np.linspace(-0.3, 0.3, len(values))
        slopes.errorbar(values, places, xerr=1.96 * errors, fmt=".", color=colour, lw=0.5)
        if len(findings["classes"]) > 2 and len(values):
            place = {"transform": slopes.get_yaxis_transform(), "va": "center", "size": 8}
            slopes.text(1.01, row, *_shorten([column["class"]]), parse_math=False, **place)
    if findings["classes"]:
        slopes.set_xlabel(f"log odds of {tables.slope_class(findings)}", parse_math=False)
    slopes.axvline(0, color="grey", linestyle=":")
    slopes.set_title("Each site's slope and 95% interval. Orange: changes strength; red: sign")
    return figure


def _table(table: Table) -> str:
    notes = (f"<p>{escape(note)}</p>" for note in table.notes)
    return grid(table.header, table.rows, table.text_columns) + "".join(notes)


def _collapsed_table(table: Table) -> str:
    inside = grid(table.header, table.rows, table.text_columns)
    return f"<details><summary>{escape(table.title)}</summary>{inside}</details>"


def html(findings: Findings) -> str:
    """Returns the page, with its plots embedded."""
    summary = tables.summary_table(findings)
    parts = [_table(summary), picture(_scores_figure(findings), "Scores by site, and calibration")]
    parts.append(_collapsed_table(tables.sites_table(findings)))
    if tables.leading_columns(findings):
        parts += ["<h2>The columns</h2>", _table(tables.columns_table(findings))]
        caption = "The columns' importance, and their slopes by site"
        parts.append(picture(_columns_figure(findings), caption))
    if findings["columns"]:
        parts.append(_collapsed_table(tables.columns_table(findings, every=True)))
    if findings["choice"]:
        parts += ["<h2>The final model</h2>", f"<pre>{escape(findings['choice'])}</pre>"]
    if findings.get("explanation"):
        parts += ["<h2>What the final model learned</h2>", *sections(findings["explanation"])]
    return page(summary.title, parts)
