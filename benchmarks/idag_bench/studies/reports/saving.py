"""Saves a report in the format that the file's name implies, and over no file but a report."""

import re
from pathlib import Path

from idag_bench.output.destinations import check_file
from idag_bench.output.files import save_text
from idag_bench.output.pages import is_page_of
from idag_bench.output.table import Table
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.sources import stored_data_folders
from idag_bench.studies.reports.writing import FORMATS, rendered
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_data.errors import InputError, choose

_FORMAT_OF_SUFFIX = {".tex": "latex", ".csv": "csv", ".html": "html", ".htm": "html"}
_FORMAT_OF_SUFFIX |= {".md": "markdown", ".markdown": "markdown"}
_PLAIN_SUFFIXES = ("", ".txt", ".text", ".log", ".out")
_MAX_REPORT_BYTES = 2**26

_LATEX_OPENING = r"\begin{table} % Needs \usepackage{booktabs}"
_HEADER = re.compile(
    r"domain role examples .+ 95% interval|method .*average worst"
    r"|model worst site mean spread worst|method held out left out drawn seed draw step .+"
)
_NOTE = re.compile(
    r"One seed, so|This model's graph|Selection: |With .+ held out, the views|Missing: |Diverged: "
    r"|Two-sided t-tests|A difference is mean|Bold: |Warning: |There are \S+ more warnings|Expect "
    r"|It ties with|It beats all|.+ wins here: |The references use|Its \d+% |There is one site"
    r"|The \d+ sites were|Trained on but not|Boosting is given|The rows differ in their networks"
    r"|.+, against ERM"
)


def _is_header(line: str) -> bool:
    return bool(_HEADER.fullmatch(" ".join(re.sub(r'[|,"]', " ", line).split())))


def _is_report(path: Path, new: str) -> bool:
    """Says whether a file has the layout of any release's report, with no text added to it."""
    if is_page_of(path, ""):
        return True
    if path.stat().st_size > _MAX_REPORT_BYTES:
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    if text.startswith(_LATEX_OPENING):
        return not re.sub(rf"(?s){re.escape(_LATEX_OPENING)}.*?\\end{{table}}", "", text).strip()
    first, *rest = [line for line in text.splitlines() if line.strip()] or [""]
    if _is_header(first):  # CSV, which has neither a title nor notes.
        return "|" not in first[:1] and all("," in line for line in rest)
    known = set(new.splitlines())

    def is_row(line: str) -> bool:
        return line.startswith(("|", "─")) or "   " in line

    is_unedited = all(is_row(line) or line in known or _NOTE.match(line) for line in rest)
    is_titled = re.search(r" on |to expect at a new site|Every run: ", first)
    return bool(rest and is_titled and _is_header(rest[0]) and is_unedited)


def _format_for(out: Path, requested: str | None) -> str:
    """Returns the format that a file's suffix implies, and checks a `requested` one against it."""
    suffix, requested = out.suffix.lower(), requested and choose(requested, FORMATS, "format")
    if (implied := _FORMAT_OF_SUFFIX.get(suffix)) and requested not in (None, implied):
        raise InputError(f"The suffix of {out} means {implied}, not --format {requested}.")
    if not (implied or requested or suffix in _PLAIN_SUFFIXES):
        raise InputError(
            f"No report has the suffix {suffix}. Use .txt, .md, .tex, .csv or .html, or give "
            "--format."
        )
    return implied or requested or "text"


def save_report(table: Table, folder: Path, out: Path, format: str | None) -> None:
    """Writes the table of the run or sweep in `folder` to a file outside its data."""
    if (sweep := SweepFolder(folder)).manifest.exists():
        data = sweep.description()["data"]
    else:
        data = RunFolder(folder).description()["config"]["data"]
    text = rendered(table, _format_for(out, format))
    check_file(out, "report", lambda path: _is_report(path, text), stored_data_folders(data))
    save_text(out, text)
