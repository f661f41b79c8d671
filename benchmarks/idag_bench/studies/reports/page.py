"""Renders the report of a run or a sweep as one HTML page."""

from html import escape
from typing import Any

import numpy as np

from idag_bench.output import figures
from idag_bench.output.pages import grid, page, picture
from idag_bench.output.summaries import describe_selection
from idag_bench.output.table import Table
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.graph import draw_graph, graph_of
from idag_bench.runs.trained_model import open_run
from idag_bench.settings.plugins import MissingPluginError

_MOST_CLASSES_SHOWN = 30


def _confusion(result: dict[str, Any], classes: list[str]) -> str:
    """Renders the confusion matrix. With many classes, it shows those with the most mistakes."""
    if not result.get("confusion"):
        return "<p>Repeat the run's command to record its confusion matrix.</p>" if classes else ""
    true, predicted, count = np.array(result["confusion"]).T
    counts = np.zeros((len(classes),) * 2, int)
    counts[true, predicted] = count
    mistakes = counts.sum(0) + counts.sum(1) - 2 * np.diag(counts)
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_SHOWN])
    shades = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[np.ix_(kept, kept)]
    rows = [[classes[row], *(f"{n:,}" for n in counts[row, kept])] for row in kept]
    header = ["true ↓ predicted →", *(classes[column] for column in kept)]
    scored = "the test rows" if result.get("test_scores") else "the validation parts"
    title = f"Confusion on {result['test_domain'] or scored}"
    title += f", for the {len(kept)} most confused classes" if len(kept) < len(classes) else ""
    return f"<h3>{escape(title)}</h3>" + grid(header, rows, 1, np.pad(shades, [(0, 0), (1, 0)]))


def _graph(folder: RunFolder, records: figures.Records) -> str:
    if not folder.checkpoints.steps():
        return "<p>It is not drawn, because the sweep did not keep this run's weights.</p>"
    try:
        model = open_run(folder.path)
    except MissingPluginError:
        return "<p>It is not drawn, because that would run a plug-in.</p>"
    spec, columns = model.config.components.algorithm, model.preparation.encoding.features
    graph = graph_of(spec, model.state, columns)
    return picture(draw_graph(graph, model.config.label, records), "The learned graph")


def _run_section(title: str, folder: RunFolder, is_open: bool) -> str:
    """Renders a run's curves, confusion matrix and graph, in a section that folds away."""
    result, records = folder.result() or {}, folder.records()
    parts = [f"<p>The model is from {escape(describe_selection(result))}.</p>"]
    parts.append(picture(figures.curves(records, result), "Training and validation curves"))
    parts.append(_confusion(result, folder.description()["classes"]))
    if result.get("children"):
        parts.append(f"<p>{escape(result['children']['summary'])}</p>")
    if result["graph"]:
        parts.append(f"<h3>The learned graph; h = {result['graph']['h']:.3g} before pruning</h3>")
        parts.append(_graph(folder, records))
    opening = "<details open>" if is_open else "<details>"
    return f"{opening}<summary>{escape(title)}</summary>{''.join(parts)}</details>"


def _with_notes(table: Table) -> list[str]:
    notes = (f"<p>{escape(note)}</p>" for note in (*table.notes, *table.legend))
    return [grid(table.header, table.rows, table.text_columns), *notes]


def html(table: Table) -> str:
    """Returns the page of a table, with its tests against ERM and its selected runs."""
    runs = [_run_section(*run, is_open=i == 0) for i, run in enumerate(table.runs.items())]
    parts = [
        *_with_notes(table),
        *(["<h2>Against ERM</h2>", *_with_notes(table.against_erm)] if table.against_erm else []),
        *(["<h2>The selected runs</h2>", *runs] if runs else []),
    ]
    return page(table.title, parts)
