"""An explanation as the sections of an HTML page."""

from html import escape
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from idag_bench.output.diagram import CAUSE, EFFECT, GREY, Diagram, figure_of
from idag_bench.output.markup import bar, data_url, markup_grid, page, picture
from idag_bench.output.table import data_name

GENERATOR = "idag explain"

Found = dict[str, Any]

_MOST_COLUMNS = 12
_MOST_DOMAINS = 12
_MOST_CHILDREN_OPEN = 4


def _image(url: str, description: str) -> str:
    return f'<img alt="{escape(description)}" src="{escape(url)}">'


def _tile(images: str, *captions: str) -> str:
    lines = "".join(f'<span title="{escape(text)}">{escape(text)}</span>' for text in captions)
    return f'<figure class="tile"><div>{images}</div>{lines}</figure>'


def _strip(title: str, tiles: list[str]) -> str:
    return f'<div class="strip"><strong>{escape(title)}</strong><div>{"".join(tiles)}</div></div>'


def _folded(title: str, inside: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{inside}</details>"


def _graph(graph: Found) -> list[str]:
    diagram = Diagram(*(graph[field] for field in Diagram._fields))
    how = "This is the graph that the run learned."
    how = how if graph["learned"] else "On the left is what the model relies on most."
    how += " A thicker arrow is a stronger link." * (len(diagram.causes) > 1)
    return [
        picture(figure_of(diagram), "Causes, the label and its effects", dpi=160),
        f"<p>{how} The run treats all that it keeps as causes, so an effect that is equally strong "
        "in every domain would be on the left too.</p>",
    ]


def _strengths(child: Found) -> str:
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
    rest = _folded(f"All {len(seen):,} training domains", table(names))
    return f"<div>{table(names[:half] + names[-half:])}{rest}</div>"


def _child(child: Found) -> str:
    parts = [_strengths(child)]
    if child["columns"] and max(map(abs, child["columns"].values())) < 0.995:  # Or it is that one.
        span = -1.0 * (min(child["columns"].values()) < 0), 1.0
        rows = [[escape(n), bar(v, span, EFFECT), f"{v:.2f}"] for n, v in child["columns"].items()]
        parts.append(markup_grid(["column", "correlation with the child", ""], rows, 2))
    inside = f'<div class="beside">{"".join(parts)}</div>'
    for end, examples in (child["ends"] or {}).items():
        tiles = [
            _tile(_image(each["picture"], each["label"]), each["label"], each["domain"])
            for each in examples
        ]
        inside += _strip(f"{end.capitalize()} end", tiles)
    if (follows := child["model_correlation"]) is not None:
        inside += (
            "<p>Among examples with the same label, its correlation with the model's output is "
            f"<strong>{follows:.2f}</strong>. At 0, the model does not follow it at all.</p>"
        )
    title = child["name"][0].upper() + child["name"][1:]
    return f'<section class="card"><h3>{escape(title)}</h3>{inside}</section>'


def _children(children: list[Found], left_out: bool) -> list[str]:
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
        *([_folded(f"{len(rest)} more", "".join(rest))] if rest else []),
    ]


def _change(found: Found) -> tuple[str, str]:
    """Gives the format of a change in the prediction, and its meaning."""
    if found["classes"]:
        return ".1%", "how much probability moves to other classes"
    return ".2f", "how far the prediction moves, in standard deviations of the label"


def _columns(found: Found) -> list[str]:
    columns, (style, meaning) = found["columns"], _change(found)
    span = 0.0, columns[0]["change"]

    def shaded(loading: float) -> str:
        shade = f"background:rgb(217 72 15 / {0.6 * loading**2:.2f})"
        text = f"{loading:.2f}" if abs(loading) >= 0.1 else "·"
        return f'<span class="chip" style="{shade}">{text}</span>'

    def table(shown: list[Found]) -> str:
        rows = [
            [
                escape(each["column"]),
                bar(each["change"], span, CAUSE),
                format(each["change"], style),
                *map(shaded, each["children"]),
            ]
            for each in shown
        ]
        children = [f"child {at + 1}" for at in range(len(columns[0]["children"]))]
        return markup_grid(["column", "use by the model", "", *children], rows, 2)

    of_children = [c for c in columns[_MOST_COLUMNS:] if max(np.abs([0, *c["children"]])) > 0.5]
    shown = columns[:_MOST_COLUMNS] + of_children[:_MOST_COLUMNS]
    beside = " Beside it is the column's correlation with each child, given the label."
    return [
        "<h2>Which columns the model uses</h2>",
        f"<p>Each column in turn was given another row's value. The bar is {meaning}, on average."
        f"{beside * bool(columns[0]['children'])}</p>",
        table(shown),
        *([_folded(f"All {len(columns)} columns", table(columns))] * (len(shown) < len(columns))),
    ]


def _overlay(values: Any, above: str, below: str, signed: bool) -> str:
    values = np.array(values, float)
    colours = np.where(values[..., None] >= 0, *map(ImageColor.getrgb, (above, below)))
    opacity = np.abs(values) ** 0.7 if signed else 0.9 * values**1.5
    image = Image.fromarray(np.dstack([colours, 255 * opacity]).astype(np.uint8))
    return _image(data_url(image), "The pixels that count")


def _pixels(pixels: Found) -> list[str]:
    examples, signed = pixels["examples"], pixels["signed"]
    originals = [_image(each["picture"], each["label"]) for each in examples]

    def maps(title: str, values: list[Any], colour: str, captions: list[str]) -> str:
        tiles = [
            _tile(
                original.replace("<img", '<img class="faint"', 1)
                + _overlay(own, *((EFFECT, CAUSE) if signed else (colour, colour)), signed),
                caption,
            )
            for original, own, caption in zip(originals, values, captions, strict=True)
        ]
        return _strip(title, tiles)

    says = [each["predicted"] and f"says {each['predicted']}" for each in examples]
    reading = (
        "Orange pixels speak for the model's answer, and blue ones against it."
        + " For a child, orange is toward its high end." * bool(pixels["children"])
        if signed
        else "The deeper the colour, the more a small change there moves the output."
    )
    tiles = [_tile(i, e["label"], e["domain"]) for i, e in zip(originals, examples, strict=True)]
    return [
        "<h2>Which pixels the model uses</h2>",
        f"<p>{reading} These maps come from gradients, and are a rough guide.</p>",
        _strip("Picture", tiles),
        maps("Model", pixels["model"], CAUSE, says),
        *(
            maps(f"Child {number}", values, EFFECT, [""] * len(says))
            for number, values in enumerate(pixels["children"], 1)
        ),
    ]


def _views(found: Found) -> list[str]:
    views, (style, meaning) = found["views"], _change(found)
    span = 0.0, max(views[0]["change"], 0.5)
    rows = [
        [
            escape(each["view"]),
            " → ".join(_image(url, each["view"]) for url in each["pictures"] or ()),
            bar(each["change"], span, CAUSE),
            format(each["change"], style),
            *([] if each["switched"] is None else [f"{each['switched']:.0%}"]),
            f"{each['examples']:,}",
        ]
        for each in views
    ]
    header = ["view", "", "change", "", *["answer changes"] * bool(found["classes"]), "examples"]
    return [
        "<h2>How much each view changes the predictions</h2>",
        f"<p>A view shows the same example in another way. The bar is {meaning}, on average. If a "
        "view should not alter the label, a long bar is a warning.</p>",
        markup_grid(header, rows, 3),
    ]


def sections(found: Found) -> list[str]:
    counts = found["examples"]
    domains = f"{len(counts):,} domain{'s' * (len(counts) > 1)}"
    notes = [*found["notes"], f"Measured on {sum(counts.values()):,} examples from {domains}."]
    return [
        f'<p class="lead">{escape(found["summary"])}</p>',
        *([f"<pre>{escape(found['report'])}</pre>"] if found["report"] else []),
        *(_graph(found["graph"]) if found["graph"] else []),
        *(_children(found["children"], found["left_out"]) if found["children"] else []),
        *(_columns(found) if found["columns"] else []),
        *(_pixels(found["pixels"]) if found["pixels"] else []),
        *(_views(found) if found["views"] else []),
        *(f"<p><small>{escape(note)}</small></p>" for note in notes),
    ]


def html(found: Found) -> str:
    title = f"What {found['algorithm']} learned from {data_name(found['data'])}"
    return page(title, sections(found), GENERATOR)
