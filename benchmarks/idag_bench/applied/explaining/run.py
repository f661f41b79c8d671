"""Explains a run on labelled data, and writes the page."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from idag_bench.applied.explaining.measure import measure
from idag_bench.applied.explaining.page import GENERATOR, change_format, html
from idag_bench.output.console import printable
from idag_bench.output.destinations import check_file
from idag_bench.output.files import save_text
from idag_bench.output.pages import is_page_of
from idag_bench.output.table import warning_notes
from idag_bench.runs.evaluation import read_labelled
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.sources import data_folders, stored_data_folders
from idag_bench.runs.trained_model import TrainedModel
from idag_bench.settings.parsing import Settings
from idag_data import InputError

_MOST_NAMED = 5


class Explanation(dict[str, Any]):
    """Holds the numbers that explain a run. In a notebook it displays as their page."""

    @property
    def html(self) -> str:
        """The page, which needs no other file."""
        return html(self)

    def __repr__(self) -> str:
        lines = [self["summary"], *filter(None, [self["report"]])]
        style, _ = change_format(self)
        for key, cause in (("column", "a column is swapped"), ("view", "it is shown a view")):
            if leading := self[f"{key}s"][:_MOST_NAMED]:
                changes = ", ".join(f"{item[key]} {item['change']:{style}}" for item in leading)
                lines.append(f"The model's prediction moves when {cause}: {changes}.")
        return printable("\n".join([*lines, *self["notes"]]))

    def _repr_html_(self) -> str:
        style = "width:100%;height:48rem;border:0"  # A frame keeps the page's style to itself.
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def _check_page(out: Path, data: list[Path]) -> None:
    check_file(out, "explain", lambda path: is_page_of(path, GENERATOR), data)
    if out.suffix.lower() not in ("", ".html", ".htm"):
        raise InputError(f"The page is HTML, so {out} must end in .html.")


def explain(
    model: TrainedModel,
    folder: Path,
    data: Any,
    options: Settings,
    views: Sequence[str],
    out: Path | None,
) -> Explanation:
    """Measures the model on `data`, read with `options`, and writes the page to `out` if given."""
    sources = [*data_folders(data), *stored_data_folders(model.config.data)]
    if out:
        _check_page(out, sources)
    dataset = read_labelled(model, data, options)
    explanation = Explanation(measure(model, RunFolder(folder), dataset, views))
    explanation["notes"] += warning_notes([RunFolder(folder).result()])
    if out:
        page = explanation.html
        _check_page(out, sources)  # A file may have appeared there while measuring.
        save_text(out, page)
    return explanation
