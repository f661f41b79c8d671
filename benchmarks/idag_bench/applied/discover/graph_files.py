"""A discovered graph as a drawing, and as GML and DOT for other tools."""

from pathlib import Path

import networkx
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from numpy.typing import NDArray

from idag_bench.output.files import write_text
from idag_jax.dag import LearnedDag

_MAX_NAME = 24


def _positions(edges: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Places each node below its deepest parent and near its parents. Lone nodes come last."""
    depth = np.zeros(len(edges), int)
    while not np.array_equal(depth, deeper := np.max(edges * (depth + 1), axis=1)):
        depth = deeper
    depth[~(edges.any(0) | edges.any(1))] = depth.max() + edges.any()
    x = np.zeros(len(edges))
    for level in np.unique(depth):
        nodes = np.flatnonzero(depth == level)
        parents_x = edges[nodes] @ x / np.maximum(edges[nodes].sum(1), 1)
        slots = np.arange(len(nodes)) - (len(nodes) - 1) / 2 + 0.3 * (level % 3 - 1)
        x[nodes[np.argsort(parents_x, kind="stable")]] = slots
    return np.column_stack([x, -depth])


def draw(graph: LearnedDag, target: str | None) -> Figure:
    """Draws causes above their effects, and highlights the target and its parents."""
    positions = _positions(graph.adjacency != 0)
    (left, bottom), (right, top) = positions.min(0), positions.max(0)
    names = [n if len(n) <= _MAX_NAME else n[: _MAX_NAME - 1] + "…" for n in graph.names]
    pitch = 0.6 + 0.085 * max(map(len, names))
    size = np.clip([pitch * (right - left + 1), 0.9 * (top - bottom + 1) + 0.6], (7, 3), 50)
    figure = Figure(figsize=tuple(size), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(left - 0.6, right + 0.6), ylim=(bottom - 0.5, top + 0.5))
    axes.set_axis_off()
    axes.set_title(
        "Blue raises, red lowers. Dashed: direction not settled. Faint: low confidence.", size=9
    )
    parents = graph.parents(target) if target else ()
    boxes = []
    for name, label, (x, y) in zip(graph.names, names, positions, strict=True):
        colour = "gold" if name == target else "lightyellow" if name in parents else "white"
        style = {"boxstyle": "round", "facecolor": colour, "edgecolor": "grey"}
        text = axes.text(x, y, label, ha="center", va="center", bbox=style, parse_math=False)
        boxes.append(text.get_bbox_patch())
    figure.draw_without_rendering()  # The arrows stop at the boxes, whose sizes this computes.
    for effect, cause in np.argwhere(graph.adjacency):
        confidence = 1.0 if graph.confidence is None else graph.confidence[effect, cause]
        settled, levels = graph.settled[effect, cause], (positions[cause] - positions[effect])[1]
        arrow = FancyArrowPatch(
            tuple(positions[cause]),
            tuple(positions[effect]),
            patchA=boxes[cause],
            patchB=boxes[effect],
            arrowstyle="-|>" if settled else "<|-|>",
            linestyle="-" if settled else "--",
            connectionstyle=f"arc3,rad={0.2 if levels > 1 else 0}",
            color="C0" if graph.adjacency[effect, cause] > 0 else "C3",
            alpha=0.2 + 0.8 * confidence,
            mutation_scale=14,
        )
        axes.add_artist(arrow)
    return figure


def _quoted(name: str) -> str:
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _as_dot(graph: networkx.DiGraph) -> str:
    """Returns DOT text. Weights are labels, since DOT's own `weight` cannot be negative."""
    lines = [_quoted(node) for node in graph]
    for cause, effect, edge in graph.edges(data=True):
        style = "solid" if edge["settled"] else "dashed"
        attributes = f'[label="{edge["weight"]:.3g}", style={style}]'
        lines.append(f"{_quoted(cause)} -> {_quoted(effect)} {attributes}")
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def write(graph: networkx.DiGraph, out: Path) -> None:
    """Writes `graph.gml` and `graph.dot`."""
    write_text(out / "graph.gml", "".join(f"{line}\n" for line in networkx.generate_gml(graph)))
    write_text(out / "graph.dot", _as_dot(graph))
