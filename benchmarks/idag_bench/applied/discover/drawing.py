"""A discovered graph, drawn with causes above their effects."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from numpy.typing import NDArray

from idag_jax.dag import LearnedDag

_LONGEST_NAME = 24


def _positions(edges: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Places each node below its deepest parent and near its parents. Lone nodes come last."""
    depth = np.zeros(len(edges), int)
    while not np.array_equal(depth, deeper := np.max(edges * (depth + 1), axis=1)):
        depth = deeper
    depth[~(edges.any(0) | edges.any(1))] = depth.max() + edges.any()
    across = np.zeros(len(edges))
    for level in np.unique(depth):
        nodes = np.flatnonzero(depth == level)
        pull = edges[nodes] @ across / np.maximum(edges[nodes].sum(1), 1)
        spots = np.arange(len(nodes)) - (len(nodes) - 1) / 2 + 0.3 * (level % 3 - 1)
        across[nodes[np.argsort(pull, kind="stable")]] = spots
    return np.column_stack([across, -depth])


def draw(graph: LearnedDag, edges: NDArray[np.bool_], target: str | None) -> Figure:
    places = _positions(edges)
    (left, bottom), (right, top) = places.min(0), places.max(0)
    names = [n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 1] + "…" for n in graph.names]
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
    for name, shown, (x, y) in zip(graph.names, names, places, strict=True):
        colour = "gold" if name == target else "lightyellow" if name in parents else "white"
        style = {"boxstyle": "round", "facecolor": colour, "edgecolor": "grey"}
        text = axes.text(x, y, shown, ha="center", va="center", bbox=style, parse_math=False)
        boxes.append(text.get_bbox_patch())
    figure.draw_without_rendering()  # The arrows stop at the boxes, whose sizes this settles.
    for effect, cause in np.argwhere(edges):
        sure = 1.0 if graph.confidence is None else graph.confidence[effect, cause]
        settled, levels = graph.settled[effect, cause], places[cause, 1] - places[effect, 1]
        arrow = FancyArrowPatch(
            tuple(places[cause]),
            tuple(places[effect]),
            patchA=boxes[cause],
            patchB=boxes[effect],
            arrowstyle="-|>" if settled else "<|-|>",
            linestyle="-" if settled else "--",
            connectionstyle=f"arc3,rad={0.2 if levels > 1 else 0}",
            color="C0" if graph.adjacency[effect, cause] > 0 else "C3",
            alpha=0.2 + 0.8 * sure,
            mutation_scale=14,
        )
        axes.add_artist(arrow)
    return figure
