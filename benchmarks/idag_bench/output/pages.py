"""Builds self-contained HTML pages, which need no other file, no script and no network."""

import base64
import io
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from idag_bench.output.destinations import starts_with
from idag_bench.output.files import as_png
from idag_bench.output.table import is_best

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff;
  max-width: 66rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin-top: 2.5rem } h3 { font-size: 1rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .3rem .8rem; text-align: right; border-bottom: 1px solid #d8dee4 }
thead th { border-bottom: 2px solid #1b1f24 } .text { text-align: left }
p { color: #4b5563; margin: .4rem 0 } img { max-width: 100% } pre { white-space: pre-wrap }
details { border-top: 1px solid #d8dee4; padding: .5rem 0 } summary { cursor: pointer }
small { color: #6b7280; font-size: .8rem } td img { height: 3rem; vertical-align: middle }
.lead { color: inherit; font-size: 1.05rem; background: #f3f5f8; border-radius: .5rem;
  padding: .9rem 1.1rem; margin: 1rem 0 1.5rem }
.card { border: 1px solid #d8dee4; border-radius: .5rem; padding: 1rem 1.2rem; margin: 1rem 0 }
.card h3 { margin: 0 0 .3rem } .card th { font-weight: 500; color: #4b5563; border-width: 1px }
.beside { display: flex; flex-wrap: wrap; gap: .5rem 2.5rem; margin-bottom: .9rem }
.bar { position: relative; width: min(14rem, 28vw); height: .8rem }
.bar i { position: absolute; height: 100%; border-radius: 2px; print-color-adjust: exact }
.bar .zero { top: -.3rem; height: 1.4rem; width: 1px; background: #1b1f24 }
.chip { display: inline-block; width: 3.2rem; text-align: center; border-radius: .25rem }
.strip { display: flex; flex-wrap: wrap; gap: .2rem .5rem; margin: .7rem 0 }
.strip > strong { width: 5.5rem; padding-top: .2rem }
.strip > div { flex: 1 1 18rem; display: flex; flex-wrap: wrap; gap: .5rem }
.tile { margin: 0; width: 6.4rem; font-size: .78rem; line-height: 1.3; text-align: center }
.tile div { display: grid; margin-bottom: .15rem }
.tile img { grid-area: 1 / 1; width: 100%; height: 100%; border-radius: .3rem; z-index: 1 }
.tile span { display: block; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.tile span + span { color: #6b7280 } .tile .faint { filter: grayscale(1); opacity: .2; z-index: 0 }
"""


def picture(figure: Any, description: str, dpi: int = 85) -> str:
    """Returns an `img` element that embeds a Matplotlib figure."""
    data = base64.b64encode(as_png(figure, dpi)).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{data}">'


def data_url(image: Image.Image) -> str:
    """Encodes a photograph as JPEG, and a small or transparent image as PNG."""
    kind = "jpeg" if image.mode == "RGB" and max(image.size) > 64 else "png"
    image.save(encoded := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def bar(value: float, span: tuple[float, float], colour: str) -> str:
    """Draws a bar from 0 to the value, on an axis that covers the span."""
    width = span[1] - span[0] or 1
    place = f"left:{(min(value, 0) - span[0]) / width:.1%};width:{abs(value) / width:.1%}"
    zero = f'<i class="zero" style="left:{-span[0] / width:.1%}"></i>' if span[0] else ""
    return f'<div class="bar"><i style="{place};background:{colour}"></i>{zero}</div>'


def details(title: str, body: str) -> str:
    """Returns a collapsed section. The title is text, and the body is markup."""
    return f"<details><summary>{escape(title)}</summary>{body}</details>"


def markup_grid(header: list[str], rows: list[list[str]], texts: int, shades: Any = None) -> str:
    """Returns a table of cells that are already markup.

    The first `texts` columns are aligned left. `shades` gives each cell a tint, from 0 to 1.
    """

    def cell(tag: str, content: str, column: int, shade: float = 0) -> str:
        style = f' style="background:rgb(37 99 235 / {0.55 * shade:.2f})"' if shade else ""
        kind = ' class="text"' if column < texts else ""
        return f"<{tag}{kind}{style}>{content}</{tag}>"

    shades = np.zeros((len(rows), len(header))) if shades is None else shades
    head = "".join(cell("th", text, i) for i, text in enumerate(header))
    body = "".join(
        f"<tr>{''.join(cell('td', text, i, tints[i]) for i, text in enumerate(row))}</tr>"
        for row, tints in zip(rows, shades, strict=True)
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead>{body}</table></div>'


def grid(header: list[str], rows: list[list[str]], texts: int, shades: Any = None) -> str:
    """Returns `markup_grid` of plain-text cells, with the best scores in bold."""

    def marked(cells: list[str]) -> list[str]:
        return [f"<strong>{escape(c)}</strong>" if is_best(c) else escape(c) for c in cells]

    return markup_grid(marked(header), list(map(marked, rows)), texts, shades)


def _head(generator: str) -> str:
    signature = f'<meta name="generator" content="{generator}">' if generator else ""
    lines = [
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">{signature}',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
    ]
    return "\n".join(lines)


def is_page_of(path: Path, generator: str) -> bool:
    """Returns whether `page` made this file for that generator."""
    return starts_with(path, _head(generator).encode())


def page(title: str, parts: list[str], generator: str = "") -> str:
    """Returns a whole page, in ASCII, from a title and parts that are already markup."""
    lines = [
        _head(generator),
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{escape(title)}</h1>",
        *parts,
        "</body></html>",
    ]
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode() + "\n"
