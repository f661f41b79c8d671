"""Results for Python callers: a data frame, and a run's result that displays as a table."""

import functools
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from idag_bench.output.table import Number, Table, warning_notes
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.trained_model import TrainedModel, open_run
from idag_bench.settings.config import RunConfig
from idag_bench.studies.reports.tables import result_table
from idag_bench.studies.reports.writing import rendered, table_of
from idag_jax.training.buckets import local_copy, url_of


def data_frame(table: Table) -> pd.DataFrame:
    def frame(part: str) -> pd.DataFrame:
        rows = [[getattr(cell, part, cell) for cell in row[1:]] for row in table.rows]
        index = pd.Index([row[0] for row in table.rows], name=table.header[0])
        return pd.DataFrame(rows, index, [name.removesuffix(" in %") for name in table.header[1:]])

    found = frame("value")
    found.attrs = {"title": table.title.replace(" in %", ""), "notes": table.notes}
    if all(isinstance(cell, Number) for row in table.rows for cell in row[1:]):
        found.attrs["standard_errors"] = frame("error").to_dict()
    if table.against_erm:
        found.attrs["against_erm"] = data_frame(table.against_erm).to_dict("index")
    return found


class RunResult(dict[str, Any]):
    """Holds the contents of `result.json`, with the run's `path` and its `model`."""

    def __init__(self, result: dict[str, Any], out: Any, folder: Path, config: RunConfig) -> None:
        super().__init__(result)
        self.path = url_of(out) or Path(out)
        self._plugins = [plugin.value for plugin in config.components.plugins.values()]
        self._is_fit = RunFolder(folder).findings.exists()

    @functools.cached_property
    def model(self) -> TrainedModel:
        with local_copy(self.path) as folder:
            return open_run(folder, self._plugins)

    def _table(self) -> Table:
        if not self._is_fit:
            return result_table(self, None)
        with local_copy(self.path) as folder:
            return table_of(folder)

    def __repr__(self) -> str:
        return rendered(self._table(), "text").rstrip()

    def _repr_html_(self) -> str:
        table = self._table()
        grid = pd.DataFrame(table.rows, columns=table.header).to_html(index=False, border=0)
        warnings = "".join(f"<p>{escape(note)}</p>" for note in warning_notes([self]))
        return f"<p><b>{escape(table.title)}</b></p>{grid}{warnings}"
