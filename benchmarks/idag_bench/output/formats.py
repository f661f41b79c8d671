"""Renders a table for a terminal, or as Markdown, LaTeX or CSV. Names are escaped in each."""

import re
import unicodedata

from idag_bench.output.console import show_table
from idag_bench.output.files import csv_text
from idag_bench.output.table import Number, Table, is_best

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
_MARKDOWN_SIGN = r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\."
_LIGATURE = r"([-`',])(?=\1)|[!?](?=`)"  # TeX would set each of these pairs as one other sign.


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+", " ", text)


def show(table: Table) -> None:
    """Prints the table, its notes and any paired tests to stdout."""
    print(_one_line(table.title))
    header, *rows = ([_one_line(cell) for cell in row] for row in (table.header, *table.rows))
    show_table(header, rows, text_columns=table.text_columns)
    for note in table.notes:
        print(_one_line(note))
    if table.against_erm:
        print()
        show(table.against_erm)


def markdown(table: Table) -> str:
    """Returns the table as Markdown, with the best scores in bold."""

    def escaped(text: str) -> str:
        return re.sub(_MARKDOWN_SIGN, r"\\\g<0>", _one_line(text))

    def cell(text: str) -> str:
        return f"**{escaped(text)}**" if is_best(text) else escaped(text)

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = ["---" if i < table.text_columns else "---:" for i in range(len(table.header))]
    header, *rows = (line(list(map(cell, row))) for row in (table.header, *table.rows))
    grid = "\n".join([header, line(rule), *rows])
    parts = [f"**{escaped(table.title)}**", grid, *map(escaped, [*table.notes, *table.legend])]
    tests = "\n" + markdown(table.against_erm) if table.against_erm else ""
    return "\n\n".join(parts) + "\n" + tests


def _latex_text(text: str) -> str:
    composed = unicodedata.normalize("NFC", _one_line(text))  # pdfLaTeX has no combining accents.
    separated = re.sub(_LIGATURE, "\\g<0>\n", composed)
    return separated.translate(str.maketrans(_LATEX)).replace("\n", "{}")


def _latex_cell(cell: str) -> str:
    text = _latex_text(cell)
    if isinstance(cell, Number):
        text = re.sub("^-", "$-$", text)
    return rf"\textbf{{{text}}}" if is_best(cell) else text


def latex(table: Table) -> str:
    """Returns a booktabs table. The first note joins the caption, and the others go below."""
    header, *rows = (" & ".join(map(_latex_cell, r)) + r" \\" for r in (table.header, *table.rows))
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    caption = " ".join([f"{table.title}.", *table.notes[:1], *table.legend])
    notes = [rf"{_latex_text(note)}\par" for note in table.notes[1:]]
    lines = [
        r"\begin{table} % Needs \usepackage{booktabs}; with graphicx, it shrinks to fit.",
        r"\centering",
        rf"\caption{{{_latex_text(caption)}}}",
        r"\smallskip\small\setlength{\tabcolsep}{4pt}",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        *([r"\par\smallskip\footnotesize\raggedright", *notes] if notes else []),
        r"\end{table}",
    ]
    tests = "\n" + latex(table.against_erm) if table.against_erm else ""
    return "\n".join(lines) + "\n" + tests


def csv(table: Table) -> str:
    return csv_text([table.header, *table.rows])
