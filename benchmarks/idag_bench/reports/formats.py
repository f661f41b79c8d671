"""A table in a terminal, Markdown, LaTeX or CSV. In each, a name stays text."""

import re

from idag_bench.output.console import show_table
from idag_bench.output.files import csv_text
from idag_bench.reports.tables import Table

_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: "{" + sign + "}" for sign in "[]*"},  # After \\ they would be read as its options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "²": r"$^2$",
    "–": "--",
}


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def show(table: Table) -> None:
    print(_one_line(table.title))
    header, *rows = ([_one_line(cell) for cell in row] for row in (table.header, *table.rows))
    show_table(header, rows, text_columns=table.text_columns)
    for note in table.notes:
        print(_one_line(note))


def markdown(table: Table) -> str:
    def plain(text: str) -> str:
        return re.sub(
            r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.",
            r"\\\g<0>",
            _one_line(text),
        )

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = ["---" if at < table.text_columns else "---:" for at in range(len(table.header))]
    header, *rows = (line(list(map(plain, row))) for row in (table.header, *table.rows))
    grid = "\n".join([header, line(rule), *rows])
    return "\n\n".join([f"**{plain(table.title)}**", grid, *map(plain, table.notes)]) + "\n"


def latex(table: Table) -> str:
    def plain(text: str) -> str:
        return _one_line(text).translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(map(plain, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{plain('. '.join([table.title, ' '.join(table.notes)]))}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\hline", header, r"\hline", *rows, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def csv(table: Table) -> str:
    return csv_text([table.header, *table.rows])
