"""Renders a table as the text of a format, or as a data frame."""

import contextlib
import io

import pandas as pd

from idag_bench.output import formats
from idag_bench.output.console import say
from idag_bench.output.table import Number, Table
from idag_bench.studies.reports import page
from idag_data.errors import choose


def _text(table: Table) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        formats.show(table)
    return text.getvalue()


def _csv(table: Table) -> str:
    """Returns the CSV. It has no place for a note, so the warnings go to stderr."""
    for note in table.notes:
        if note.startswith("Warning: "):
            say(note)
    return formats.csv(table)


FORMATS = {
    "text": _text,
    "markdown": formats.markdown,
    "latex": formats.latex,
    "csv": _csv,
    "html": lambda table: table.page() if table.page else page.html(table),
}


def rendered(table: Table, format: str) -> str:
    return FORMATS[choose(format, FORMATS, "format")](table)


def data_frame(table: Table) -> pd.DataFrame:
    """Returns a table's numbers, with its title, notes, errors and tests in `attrs`."""

    def frame(attribute: str) -> pd.DataFrame:
        rows = [[getattr(cell, attribute, cell) for cell in row[1:]] for row in table.rows]
        index = pd.Index([row[0] for row in table.rows], name=table.header[0])
        return pd.DataFrame(rows, index, [name.removesuffix(" in %") for name in table.header[1:]])

    values = frame("value")
    values.attrs = {"title": table.title.replace(" in %", ""), "notes": table.notes}
    if all(isinstance(cell, Number) for row in table.rows for cell in row[1:]):
        values.attrs["standard_errors"] = frame("error").to_dict()
    if table.against_erm:
        values.attrs["against_erm"] = data_frame(table.against_erm).to_dict("index")
    return values
