"""A report as a file: its format from its name, and whether an existing file is an earlier one."""

import re
from pathlib import Path

from idag_bench.output.destinations import check_file
from idag_bench.output.files import save_text
from idag_bench.output.markup import is_page_of
from idag_bench.output.table import Table
from idag_bench.studies.reports.writing import FORMATS, rendered
from idag_data.errors import InputError, choose

_SUFFIXES = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".tex": "latex",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
}
_PLAIN_SUFFIXES = ("", ".txt", ".text", ".log", ".out")
_LARGEST_TEXT = 2**26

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
    """Recognises a report of any release by its layout, unless a user has added text around it."""
    if is_page_of(path, ""):
        return True
    if path.stat().st_size > _LARGEST_TEXT:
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

    is_whole = all(is_row(line) or line in known or _NOTE.match(line) for line in rest)
    is_titled = re.search(r" on |to expect at a new site|Every run: ", first)
    return bool(rest and is_titled and _is_header(rest[0]) and is_whole)


def format_for(out: Path, given: str | None) -> str:
    """Gives the format that the file's suffix stands for, which one that is `given` must fit."""
    suffix, given = out.suffix.lower(), given and choose(given, FORMATS, "format")
    if (meant := _SUFFIXES.get(suffix)) and given not in (None, meant):
        raise InputError(f"{out} is a name for {meant}, not for --format {given}.")
    if not (meant or given or suffix in _PLAIN_SUFFIXES):
        raise InputError(
            f"No report has the suffix {suffix}. Use .txt, .md, .tex, .csv or .html, or give "
            "--format."
        )
    return meant or given or "text"


def save_report(table: Table, out: Path, format: str | None, data: list[Path]) -> None:
    text = rendered(table, format_for(out, format))
    check_file(out, "report", lambda path: _is_report(path, text), data)
    save_text(out, text)
