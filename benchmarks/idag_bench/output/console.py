"""Prints results to stdout and progress to stderr. A user's text is never read as markup."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_FORMULA = re.compile(r"[=@].|[+-].*([(|!*]|(?<!e)\+)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udc9f]")


def printable(text: str) -> str:
    """Escapes control characters, as in `\\x1b`. Tabs and new lines are kept."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _cell(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


class _PrintableStream:
    """Wraps a stream, and passes everything written to it through `printable`."""

    def __init__(self, stream: Any) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        self.unfiltered.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


@contextlib.contextmanager
def printable_output() -> Iterator[None]:
    """Keeps control characters out of all that is printed, and out of Python's warnings."""
    original = warnings.formatwarning
    warnings.formatwarning = lambda *args, **kwargs: printable(original(*args, **kwargs))
    try:
        with contextlib.redirect_stdout(_PrintableStream(sys.stdout)):
            yield
    finally:
        warnings.formatwarning = original


def console(stderr: bool) -> Console:
    """Returns a Rich console. It bypasses `printable_output`, so give it only `printable` text."""
    file = None if stderr else getattr(sys.stdout, "unfiltered", None)
    return Console(
        file=file, stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


def escape_formula(cell: str) -> str:
    """Escapes a CSV cell with an apostrophe, so that a spreadsheet does not run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def say(message: str) -> None:
    """Prints a progress message to stderr."""
    console(stderr=True).print(printable(message))


def show_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    text_columns: int = 1,
    stderr: bool = False,
) -> None:
    """Prints a table at its full width, so that no cell is ever cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(_cell(name), justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*map(_cell, row))
    output = console(stderr)
    output.width = 10_000
    output.print(table)
