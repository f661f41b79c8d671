"""Renders an explanation as the sections of an HTML page."""

from html import escape
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from idag_bench.output.diagram import CAUSE, EFFECT, GREY, Diagram
from idag_bench.output.figures import diagram_figure
from idag_bench.output.pages import bar, data_url, details, markup_grid, page, picture
from idag_bench.output.table import data_name

GENERATOR = "idag explain"

Record = dict[str, Any]

_MOST_COLUMNS = 12
_MOST_DOMAINS = 12
_MOST_CHILDREN_OPEN = 4


def _image(url: str, description: str, attributes: str = "") -> str:
    return f'<img{attributes} alt="{escape(description)}" src="{escape(url)}">'


def _tile(images: str, *captions: str) -> str:
    lines = "".join(f'<span title="{escape(text)}">{escape(text)}</span>' for text in captions)
    return f'<figure class="tile"><div>{images}</div>{lines}</figure>'


def _strip(title: str, tiles: list[str]) -> str:
    """Returns a titled row of captioned pictures."""
    return f'<div class="strip"><strong>{escape(title)}</strong><div>{"".join(tiles)}</div></div>'


def _example_tile(example: Record) -> str:
    return _tile(_image(example["picture"], example["label"]), example["label"], example["domain"])


def _graph(explanation: Record) -> list[str]:
    graph = explanation["graph"]
    diagram = Diagram(*(graph[field] for field in Diagram._fields))
    caption = "This is the graph that the run learned."
    caption = caption if graph["learned"] else "On the left is what the model relies on most."
    caption += " A thicker arrow is a stronger link." * (len(diagram.causes) > 1)
    return [
        picture(diagram_figure(diagram), "Causes, the label and its effects", dpi=160),
        f"<p>{caption} The run treats all that it keeps as causes, so an effect that is equally "
        "strong in every domain would be on the left too.</p>",
    ]


def _strengths(child: Record) -> str:
    """Returns the table of a child's strength by domain. Of many, it shows only the extremes."""
    seen, unseen = child["strengths"], child["unseen_strengths"]
    values = [*seen.values(), *unseen.values()]
    span = min(0, *values), max(0, *values)

    def table(names: list[str]) -> str:
        rows = [[escape(n), bar(seen[n], span, EFFECT), f"{seen[n]:.2f}"] for n in names]
        rows += [
            [f"{escape(n)} <small>not trained on</small>", bar(value, span, GREY), f"{value:.2f}"]
            for n, value in unseen.items()
        ]
        return markup_grid(["domain", "strength", ""], rows, 2)

    if len(seen) <= _MOST_DOMAINS:
        return table(list(seen))
    names, half = sorted(seen, key=seen.get, reverse=True), _MOST_DOMAINS // 2
    rest = details(f"All {len(seen):,} training domains", table(names))
    return f"<div>{table(names[:half] + names[-half:])}{rest}</div>"


def _child(child: Record) -> str:
    parts = [_strengths(child)]
    columns = child["columns"]
    if columns and max(map(abs, columns.values())) < 0.995:  # Else the child is just that column.
        span = -1.0 * (min(columns.values()) < 0), 1.0
        rows = [[escape(n), bar(v, span, EFFECT), f"{v:.2f}"] for n, v in columns.items()]
        parts.append(markup_grid(["column", "correlation with the child", ""], rows, 2))
    body = f'<div class="beside">{"".join(parts)}</div>'
    for end, examples in (child["ends"] or {}).items():
        body += _strip(f"{end.capitalize()} end", list(map(_example_tile, examples)))
    if (correlation := child["model_correlation"]) is not None:
        body += (
            "<p>Among examples with the same label, its correlation with the model's output is "
            f"<strong>{correlation:.2f}</strong>. At 0, the model does not follow it at all.</p>"
        )
    title = child["name"][0].upper() + child["name"][1:]
    return f'<section class="card"><h3>{escape(title)}</h3>{body}</section>'


def _children(explanation: Record) -> list[str]:
    children, left_out = explanation["children"], explanation["left_out"]
    cards, ends = list(map(_child, children)), children[0]["ends"]
    shown, rest = cards[:_MOST_CHILDREN_OPEN], cards[_MOST_CHILDREN_OPEN:]
    return [
        f"<h2>{'What was left out' if left_out else 'The effects that were kept'}</h2>",
        "<p>A <strong>child</strong> is an effect of the label. It predicts the label in "
        "training, but its strength differs between domains, so in the next one it may fade or "
        "reverse. Strength is how far one standard deviation of the label moves the child, in "
        "deviations of the child's own noise. Opposite signs mean a reversal."
        + " To see what a child is, compare the pictures at its two ends." * bool(ends)
        + "</p>",
        *shown,
        *([details(f"{len(rest)} more", "".join(rest))] if rest else []),
    ]


def change_format(explanation: Record) -> tuple[str, str]:
    """Returns the format specification for a change in the prediction, and what it measures."""
    if explanation["classes"]:
        return ".1%", "how much probability moves to other classes"
    return ".2f", "how far the prediction moves, in standard deviations of the label"


def _columns(explanation: Record) -> list[str]:
    columns, (style, meaning) = explanation["columns"], change_format(explanation)
    span = 0.0, columns[0]["change"]

    def shaded(loading: float) -> str:
        shade = f"background:rgb(217 72 15 / {0.6 * loading**2:.2f})"
        text = f"{loading:.2f}" if abs(loading) >= 0.1 else "·"
        return f'<span class="chip" style="{shade}">{text}</span>'

    def cells(column: Record) -> list[str]:
        change = bar(column["change"], span, CAUSE), format(column["change"], style)
        return [escape(column["column"]), *change, *map(shaded, column["children"])]

    def table(shown: list[Record]) -> str:
        children = [f"child {i + 1}" for i in range(len(columns[0]["children"]))]
        return markup_grid(["column", "use by the model", "", *children], [*map(cells, shown)], 2)

    of_children = [c for c in columns[_MOST_COLUMNS:] if max(np.abs([0, *c["children"]])) > 0.5]
    shown = columns[:_MOST_COLUMNS] + of_children[:_MOST_COLUMNS]
    beside = " Beside it is the column's correlation with each child, given the label."
    return [
        "<h2>Which columns the model uses</h2>",
        f"<p>Each column in turn was given another row's value. The bar is {meaning}, on average."
        f"{beside * bool(columns[0]['children'])}</p>",
        table(shown),
        *([details(f"All {len(columns)} columns", table(columns))] * (len(shown) < len(columns))),
    ]


def _overlay(values: Any, positive: str, negative: str, signed: bool) -> str:
    """Returns a saliency map as a translucent image, coloured by sign."""
    values = np.array(values, float)
    colours = np.where(values[..., None] >= 0, *map(ImageColor.getrgb, (positive, negative)))
    opacity = np.abs(values) ** 0.7 if signed else 0.9 * values**1.5
    image = Image.fromarray(np.dstack([colours, 255 * opacity]).astype(np.uint8))
    return _image(data_url(image), "The pixels that count")


def _pixels(explanation: Record) -> list[str]:
    pixels = explanation["pixels"]
    examples, signed = pixels["examples"], pixels["signed"]

    def maps(title: str, saliencies: list[Any], colour: str, captions: list[str]) -> str:
        tiles, colours = [], (EFFECT, CAUSE) if signed else (colour, colour)
        for example, saliency, caption in zip(examples, saliencies, captions, strict=True):
            faint = _image(example["picture"], example["label"], ' class="faint"')
            tiles.append(_tile(faint + _overlay(saliency, *colours, signed), caption))
        return _strip(title, tiles)

    answers = [example["predicted"] and f"says {example['predicted']}" for example in examples]
    legend = (
        "Orange pixels speak for the model's answer, and blue ones against it."
        + " For a child, orange is toward its high end." * bool(pixels["children"])
        if signed
        else "The deeper the colour, the more a small change there moves the output."
    )
    return [
        "<h2>Which pixels the model uses</h2>",
        f"<p>{legend} These maps come from gradients, and are a rough guide.</p>",
        _strip("Picture", list(map(_example_tile, examples))),
        maps("Model", pixels["model"], CAUSE, answers),
        *(
            maps(f"Child {number}", values, EFFECT, [""] * len(answers))
            for number, values in enumerate(pixels["children"], 1)
        ),
    ]


def _views(explanation: Record) -> list[str]:
    views, (style, meaning) = explanation["views"], change_format(explanation)
    span = 0.0, max(views[0]["change"], 0.5)
    rows = [
        [
            escape(view["view"]),
            " → ".join(_image(url, view["view"]) for url in view["pictures"] or ()),
            bar(view["change"], span, CAUSE),
            format(view["change"], style),
            *([] if view["switched"] is None else [f"{view['switched']:.0%}"]),
            f"{view['examples']:,}",
        ]
        for view in views
    ]
    switched = ["answer changes"] if explanation["classes"] else []
    return [
        "<h2>How much each view changes the predictions</h2>",
        f"<p>A view shows the same example in another way. The bar is {meaning}, on average. If a "
        "view should not alter the label, a long bar is a warning.</p>",
        markup_grid(["view", "", "change", "", *switched, "examples"], rows, 3),
    ]


def sections(explanation: Record) -> list[str]:
    """Returns the page's body as pieces of HTML. The page of `idag fit` ends with them too."""
    parts = [f'<p class="lead">{escape(explanation["summary"])}</p>']
    if explanation["report"]:
        parts.append(f"<pre>{escape(explanation['report'])}</pre>")
    keys = "graph", "children", "columns", "pixels", "views"
    for key, render in zip(keys, (_graph, _children, _columns, _pixels, _views), strict=True):
        parts += render(explanation) if explanation[key] else []
    counts = explanation["examples"]
    domains = f"{len(counts):,} domain{'s' * (len(counts) > 1)}"
    size = f"Measured on {sum(counts.values()):,} examples from {domains}."
    return parts + [f"<p><small>{escape(n)}</small></p>" for n in (*explanation["notes"], size)]


def html(explanation: Record) -> str:
    """Returns the whole page."""
    title = f"What {explanation['algorithm']} learned from {data_name(explanation['data'])}"
    return page(title, sections(explanation), GENERATOR)
