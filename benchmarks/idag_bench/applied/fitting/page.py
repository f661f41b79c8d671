"""A fit's findings as one HTML page, with plots."""

from html import escape

import numpy as np
from matplotlib.figure import Figure

from idag_bench.applied.explaining.page import sections
from idag_bench.applied.fitting import findings as tables
from idag_bench.applied.fitting.columns import SIGN, STRENGTH
from idag_bench.applied.fitting.findings import Findings
from idag_bench.output.markup import grid, page, picture
from idag_bench.output.table import Score, Table

_MOST_SITES_NAMED = 45
_LONGEST_NAME = 28
_COLOURS = {SIGN: "C3", STRENGTH: "C1"}


def _short(names: list[str]) -> list[str]:
    return [n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 1] + "…" for n in names]


def _scores(found: Findings) -> Figure:
    sites = sorted(found["sites"], key=lambda each: -each["rows"])[:_MOST_SITES_NAMED]
    figure = Figure(figsize=(12, max(3.6, 1 + 0.2 * len(sites))), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    styles = zip(sites[0]["scores"], "o|sx", ("C0", "grey", "C2", "C1"), strict=True)
    for name, marker, colour in styles:
        values = np.array([each["scores"][name] for each in sites], float)
        left.plot(values, range(len(sites)), marker, color=colour, label=name, alpha=0.8)
    left.set_yticks(range(len(sites)), _short([s["site"] for s in sites]), parse_math=False, size=8)
    left.set(title="Each site, when it was left out", ylim=(len(sites) - 0.5, -0.5))
    left.set_xlabel(Score(found["score"], []).title.removesuffix(" in %"))
    left.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower left", ncols=4, frameon=False)
    said, seen = np.transpose(found["reliability"])
    right.plot(*[[min(*said, *seen), max(*said, *seen)]] * 2, ":", color="grey")
    right.plot(said, seen, "o-")
    words = {"rmse": "label", "auc": "share of the second class", "accuracy": "share right"}
    right.set(title="Calibration on left-out rows", xlabel="predicted")
    right.set_ylabel(f"observed {words[found['score']]}")
    return figure


def _columns(found: Findings) -> Figure:
    columns = tables.leading_columns(found)
    figure = Figure(figsize=(12, 1.2 + 0.35 * len(columns)), layout="constrained")
    bars, slopes = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
    colours = [_COLOURS.get(each["behaviour"], "C0") for each in columns]
    bars.barh(range(len(columns)), [100 * each["importance"] for each in columns], color=colours)
    bars.set_yticks(range(len(columns)), _short([c["column"] for c in columns]), parse_math=False)
    bars.set(title="Importance, %", ylim=(len(columns) - 0.5, -0.5))
    for row, (each, colour) in enumerate(zip(columns, colours, strict=True)):
        values, errors = np.reshape([*each["slopes"].values()], (-1, 2)).T
        places = row + np.linspace(-0.3, 0.3, len(values))
        slopes.errorbar(values, places, xerr=1.96 * errors, fmt=".", color=colour, lw=0.5)
        if len(found["classes"]) > 2 and len(values):
            place = {"transform": slopes.get_yaxis_transform(), "va": "center", "size": 8}
            slopes.text(1.01, row, *_short([each["class"]]), parse_math=False, **place)
    if found["classes"]:
        slopes.set_xlabel(f"log odds of {tables.slope_class(found)}", parse_math=False)
    slopes.axvline(0, color="grey", linestyle=":")
    slopes.set_title("Each site's slope and 95% interval. Orange: changes strength; red: sign")
    return figure


def _table(table: Table) -> str:
    notes = (f"<p>{escape(note)}</p>" for note in table.notes)
    return grid(table.header, table.rows, table.text_columns) + "".join(notes)


def _folded(table: Table) -> str:
    inside = grid(table.header, table.rows, table.text_columns)
    return f"<details><summary>{escape(table.title)}</summary>{inside}</details>"


def html(found: Findings) -> str:
    summary = tables.summary_table(found)
    parts = [_table(summary), picture(_scores(found), "Scores by site, and calibration")]
    parts.append(_folded(tables.sites_table(found)))
    if tables.leading_columns(found):
        parts += ["<h2>The columns</h2>", _table(tables.columns_table(found))]
        parts.append(picture(_columns(found), "The columns' importance, and their slopes by site"))
    if found["columns"]:
        parts.append(_folded(tables.columns_table(found, every=True)))
    if found["choice"]:
        parts += ["<h2>The final model</h2>", f"<pre>{escape(found['choice'])}</pre>"]
    if found.get("explanation"):
        parts += ["<h2>What the final model learned</h2>", *sections(found["explanation"])]
    return page(summary.title, parts)
