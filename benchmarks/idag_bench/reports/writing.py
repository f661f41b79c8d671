"""From a folder to a report, on stdout or in a file."""

import contextlib
import io
from pathlib import Path

from idag_bench.output.files import write_text
from idag_bench.report import formats, page, tables
from idag_bench.runs.folder import RunFolder
from idag_bench.sweeps.folder import SweepFolder
from idag_data.errors import InputError, choose


def _text(table: tables.Table) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        formats.show(table)
    return text.getvalue()


_FORMATS = {
    "text": _text,
    "markdown": formats.markdown,
    "latex": formats.latex,
    "csv": formats.csv,
    "html": page.html,
}


def write_report(
    path: Path,
    format: str = "text",
    out: Path | None = None,
    selection: str | None = None,
    score: str | None = None,
    every_run: bool = False,
) -> None:
    render, sweep = _FORMATS[choose(format, _FORMATS, "format")], SweepFolder(path)
    if sweep.manifest.exists():
        table = (
            tables.every_run(sweep, score)
            if every_run
            else tables.sweep_table(sweep, selection, score)
        )
    elif not (path / "config.json").exists():
        raise InputError(f"{path} is neither a run nor a sweep.")
    elif selection or every_run:
        raise InputError(f"--selection and --every-run are for a sweep, and {path} is one run.")
    else:
        table = tables.run_table(RunFolder(path), score)
    if out:
        write_text(out, render(table))
    else:
        print(render(table), end="")
