"""Draws the part of a graph around the label: causes → label → effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CAUSE, EFFECT, INK, GREY = "#2563eb", "#d9480f", "#1b1f24", "#6b7280"

_MOST_NODES = 8
_LONGEST_NAME = 36


class Diagram(NamedTuple):
    """Holds the nodes on either side of the label, each with the weight of its edge."""

    label: str
    causes: dict[str, float]
    effects: dict[str, float]
    left_out: Sequence[str]
    """The effects that do not reach the prediction."""
    indirect: Sequence[tuple[str, str, float]] = ()
    """Edges (source, cause, weight) from nodes that have no edge into the label."""

    @property
    def num_rows(self) -> int:
        """The height of the drawing, in rows of nodes."""
        longest = max(len(self.causes), len(self.effects), len(self.indirect), 1)
        return min(longest, _MOST_NODES + 1)


def around_label(
    pruned: NDArray[Any], mask: NDArray[Any], names: Sequence[str], label: str
) -> Diagram:
    """Returns the diagram of an adjacency matrix whose last node is the label."""
    into, out_of = pruned[-1, :-1], pruned[:-1, -1]
    parents = [i for i in np.argsort(-np.abs(into), kind="stable") if into[i]]
    effects = np.flatnonzero(out_of).tolist()
    shown = np.array(parents[:_MOST_NODES], int)
    into_parents = np.abs(pruned[shown, :-1]) * (into == 0)
    strongest = np.argsort(-into_parents, axis=None, kind="stable")[:_MOST_NODES]
    return Diagram(
        label,
        {names[i]: float(into[i]) for i in parents},
        {names[i]: float(out_of[i]) for i in effects},
        [names[i] for i in effects if not mask[i]],
        [
            (names[source], names[shown[row]], float(into_parents[row, source]))
            for row, source in (divmod(int(i), len(into)) for i in strongest)
            if into_parents[row, source]
        ],
    )


def _node(axes: Axes, place: tuple[float, float], name: str, colour: str, **style: Any) -> Any:
    name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    box = {"boxstyle": "round,pad=0.4", "facecolor": "white", "edgecolor": colour} | style
    ink = "white" if box["facecolor"] == INK else INK
    return axes.text(
        *place, name, ha="center", va="center", size=10, color=ink, bbox=box, parse_math=False
    )


def _arrow(axes: Axes, source: Any, target: Any, width: float, colour: str, aim: float) -> None:
    """Draws an arrow from one box to another's left side, at the height `aim`, from 0 to 1."""
    style = {"arrowstyle": "-|>", "color": colour, "lw": 0.6 + 2.0 * width, "relpos": (1, 0.5)}
    style |= {"shrinkA": 6, "shrinkB": 9, "mutation_scale": 9, "alpha": 0.45 + 0.45 * width}
    axes.annotate("", (0, aim), (1, 0.5), target, source, arrowprops=style, zorder=1)


def _column(axes: Axes, x: float, names: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Returns positions for the first few names, and writes how many more there are."""
    shown = names[:_MOST_NODES]
    rows = len(shown) + (len(shown) < len(names))
    if len(shown) < len(names) or not names:
        text = f"and {len(names) - len(shown):,} more" if names else "none"
        axes.text(x, -max(rows - 1, 0) / 2, text, ha="center", va="center", color=GREY)
    return {name: (x, (rows - 1) / 2 - row) for row, name in enumerate(shown)}


def draw(axes: Axes, diagram: Diagram) -> None:
    """Draws the diagram. An arrow's width shows its weight, and a dashed effect is left out."""
    left, middle, right = (0.34, 0.58, 0.83) if diagram.indirect else (0.17, 0.5, 0.82)
    top = diagram.num_rows / 2 + 0.4
    axes.set(xlim=(0, 1), ylim=(0.3 - top, top + 0.5))
    axes.set_axis_off()
    is_dropped = diagram.effects and set(diagram.effects) <= set(diagram.left_out)
    effects = "Effects, left out" if is_dropped else "Effects"
    for x, title, ink in (left, "Causes", CAUSE), (middle, "Label", INK), (right, effects, EFFECT):
        axes.text(x, top, title, ha="center", va="center", size=11, weight="bold", color=ink)
    label = _node(axes, (middle, 0), diagram.label, INK, facecolor=INK, boxstyle="round,pad=0.7")

    causes, heaviest = {}, max(map(abs, diagram.causes.values()), default=0) or 1
    for name, place in _column(axes, left, list(diagram.causes)).items():
        causes[name] = _node(axes, place, name, CAUSE, facecolor="#eff6ff")
        width = abs(diagram.causes[name]) / heaviest
        _arrow(axes, causes[name], label, width, CAUSE, 0.5 + place[1] / 2.5)
    if sources := list(dict.fromkeys(source for source, _, _ in diagram.indirect)):
        nodes = {n: _node(axes, xy, n, GREY) for n, xy in _column(axes, 0.1, sources).items()}
        for source, target, weight in diagram.indirect:
            _arrow(axes, nodes[source], causes[target], min(weight / heaviest, 1), GREY, 0.5)
    heaviest = max(map(abs, diagram.effects.values()), default=0) or 1
    for name, place in _column(axes, right, list(diagram.effects)).items():
        line = "--" if name in diagram.left_out else "-"
        node = _node(axes, place, name, EFFECT, facecolor="#fff4ed", linestyle=line)
        _arrow(axes, label, node, abs(diagram.effects[name]) / heaviest, EFFECT, 0.5)
