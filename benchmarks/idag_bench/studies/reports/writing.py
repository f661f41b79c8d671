"""From a folder to its table, and from a table to the text of a format."""

import contextlib
import io
from dataclasses import replace
from pathlib import Path

from idag_bench.output import formats
from idag_bench.output.console import say
from idag_bench.runs.folder import RunFolder
from idag_bench.studies.reports import page, tables
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_data.errors import InputError, choose


def _text(table: tables.Table) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        formats.show(table)
    return text.getvalue()


def _csv(table: tables.Table) -> str:
    """CSV has no place for a note, so the warnings go to stderr."""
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


def rendered(table: tables.Table, format: str) -> str:
    return FORMATS[choose(format, FORMATS, "format")](table)


def data_of(path: Path) -> str:
    """Gives the data of a run or a sweep, as it was named."""
    if (sweep := SweepFolder(path)).manifest.exists():
        return str(sweep.description()["data"])
    return str(RunFolder(path).description()["config"]["data"])


def table_of(
    path: Path, selection: str | None = None, score: str | None = None, every_run: bool = False
) -> tables.Table:
    if (sweep := SweepFolder(path)).manifest.exists():
        if every_run:
            return tables.every_run(sweep, score)
        return tables.sweep_table(sweep, selection, score)
    if not (path / "config.json").exists():
        raise InputError(f"{path} is neither a run nor a sweep.")
    if selection or every_run:
        raise InputError(f"--selection and --every-run are for a sweep, and {path} is one run.")
    if (run := RunFolder(path)).findings.exists():
        from idag_bench.applied.fitting import findings, page

        found = findings.read_findings(run)
        choose(score or found["score"], [found["score"]], "score")
        table = findings.summary_table(found)
        return replace(table, page=lambda: page.html(found))
    return tables.run_table(run, score)
