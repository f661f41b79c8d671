"""One HTML page that needs no other file, no script and no network."""

import base64
import io
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from idag_bench.output import figures
from idag_bench.output.summaries import model_name
from idag_bench.reports.tables import Table
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.graph import graph_of
from idag_bench.runs.trained_model import open_run
from idag_bench.settings.plugins import MissingPluginError

_MOST_CLASSES_SHOWN = 30
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff;
  max-width: 66rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin-top: 2.5rem } h3 { font-size: 1rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .3rem .8rem; text-align: right; border-bottom: 1px solid #d8dee4 }
thead th { border-bottom: 2px solid #1b1f24 } .text { text-align: left }
p { color: #4b5563; margin: .4rem 0 } img { max-width: 100% }
details { border-top: 1px solid #d8dee4; padding: .5rem 0 } summary { cursor: pointer }
"""


def _picture(figure: Figure, description: str) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=85)
    data = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{data}">'


def _grid(header: list[str], rows: list[list[str]], texts: int, shades: Any = None) -> str:
    def cell(tag: str, text: str, column: int, shade: float = 0) -> str:
        style = f' style="background:rgb(37 99 235 / {0.55 * shade:.2f})"' if shade else ""
        kind = ' class="text"' if column < texts else ""
        return f"<{tag}{kind}{style}>{escape(text)}</{tag}>"

    shades = np.zeros((len(rows), len(header))) if shades is None else shades
    head = "".join(cell("th", text, at) for at, text in enumerate(header))
    body = "".join(
        f"<tr>{''.join(cell('td', text, at, own[at]) for at, text in enumerate(row))}</tr>"
        for row, own in zip(rows, shades, strict=True)
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead>{body}</table></div>'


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
    title = f"Confusion on {result['test_domain'] or 'the validation parts'}"
    title += f", for the {len(kept)} most confused classes" if len(kept) < len(classes) else ""
    return f"<h3>{escape(title)}</h3>" + _grid(header, rows, 1, np.pad(shades, [(0, 0), (1, 0)]))


def _graph(folder: RunFolder, records: figures.Records) -> str:
    try:
        model = open_run(folder.path)
    except MissingPluginError:
        return "<p>It is not drawn, because that would run a plug-in.</p>"
    spec, columns = model.config.components.algorithm, model.preparation.encoding.features
    _, pruned, mask, names = graph_of(spec, model.state, columns)
    return _picture(figures.learned_graph(pruned, mask, names, records), "The learned graph")


def _run(title: str, folder: RunFolder, is_open: bool) -> str:
    result, records = folder.result() or {}, folder.records()
    parts = [f"<p>The model is from {escape(model_name(result))}.</p>"]
    parts.append(_picture(figures.curves(records, result), "Training and validation curves"))
    parts.append(_confusion(result, folder.description()["classes"]))
    if result["graph"]:
        parts.append(f"<h3>The learned graph; h = {result['graph']['h']:.3g} before pruning</h3>")
        parts.append(_graph(folder, records))
    opening = "<details open>" if is_open else "<details>"
    return f"{opening}<summary>{escape(title)}</summary>{''.join(parts)}</details>"


def html(table: Table) -> str:
    runs = [_run(*each, is_open=not at) for at, each in enumerate(table.runs.items())]
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{escape(table.title)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{escape(table.title)}</h1>",
        _grid(table.header, table.rows, table.text_columns),
        *(f"<p>{escape(note)}</p>" for note in table.notes),
        *(["<h2>The selected runs</h2>", *runs] if runs else []),
        "</body></html>",
    ]
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode() + "\n"
