"""The graph that a run learned: its summary for `result.json`, its table and its picture."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from idag_bench.output.diagram import Diagram, around_label
from idag_bench.output.figures import learned_graph
from idag_bench.output.files import write_csv, write_figure
from idag_bench.runs.children import child_names
from idag_jax import State, dag
from idag_jax.core.spec import ModelSpec

EDGE_THRESHOLD = 0.01  # Ten Adam steps at a rate of 1e-3. Weaker edges are noise.
_MOST_NAMED = 10


class LearnedGraph(NamedTuple):
    """The adjacency matrix as learned, the exact DAG that pruning leaves, and the mask."""

    adjacency: NDArray[np.floating]
    pruned: NDArray[np.floating]
    mask: NDArray[np.floating]
    names: list[str]
    """The nodes' names: a table's columns if they are the inputs, and then any children's."""
    children: list[str]
    """The names of the label's children that the run left out."""


def graph_of(spec: ModelSpec, state: State, columns: list[str]) -> LearnedGraph:
    """Reads the learned graph from a state, prunes it, and names its nodes.

    A third item from `spec.graph`, if there is one, says whether the nodes are the inputs.
    """
    assert spec.graph
    A, mask, *stated = map(np.asarray, spec.graph(state))
    are_inputs = stated[0] if stated else not jax.tree.leaves(state.params["network"])
    children = child_names(spec, state, columns)
    width = len(mask) - len(children)
    is_columns = are_inputs and len(columns) == len(mask)
    if is_columns or width < 0 or mask[width:].any() or not A[width:-1, -1].all():
        width = len(mask)  # The children are not nodes of their own.
    direct = are_inputs and len(columns) == width
    names = columns if direct else [f"z{index}" for index in range(width)]
    names = [*names, *children][: len(mask)]
    return LearnedGraph(A, dag.prune(A, EDGE_THRESHOLD), mask, names, children)


def diagram_of(graph: LearnedGraph, label: str) -> Diagram:
    """Lays the graph out around the label, with any children that were left out."""
    diagram = around_label(graph.pruned, graph.mask, graph.names, label)
    if diagram.left_out or not graph.children:
        return diagram
    # They were removed before the graph's features were computed.
    effects = dict.fromkeys(graph.children, max(map(abs, diagram.effects.values()), default=1.0))
    return diagram._replace(effects=effects | diagram.effects, left_out=graph.children)


def draw_graph(graph: LearnedGraph, label: str | None, records: list[dict[str, Any]]) -> Any:
    return learned_graph(diagram_of(graph, label or "label"), graph.mask, graph.names, records)


def summarize_graph(graph: LearnedGraph) -> dict[str, Any]:
    """Returns the `graph` of `result.json`: h, the mask, and the edges that pruning leaves."""
    A, pruned, mask, names, _ = graph
    kept, strong = np.count_nonzero(pruned), np.count_nonzero(np.abs(A) > EDGE_THRESHOLD)
    strongest = np.argsort(-np.abs(pruned[-1]), kind="stable")[:_MOST_NAMED]
    return {
        "nodes": len(A),
        "h": float(dag.acyclicity(A)),
        "threshold": EDGE_THRESHOLD,
        "edges_kept": int(kept),
        "edges_pruned_as_weak": int(np.count_nonzero(A) - strong),
        "edges_pruned_from_cycles": int(strong - kept),
        "label_parents": int(np.count_nonzero(pruned[-1])),
        "label_children": int(np.count_nonzero(pruned[:, -1])),
        "strongest_parents": {names[i]: float(pruned[-1, i]) for i in strongest if pruned[-1, i]},
        "mask": {
            "min": float(mask.min()),
            "median": float(np.median(mask)),
            "max": float(mask.max()),
            "std": float(mask.std()),
        },
    }


def save_graph(
    spec: ModelSpec,
    state: State,
    columns: list[str],
    records: list[dict[str, Any]],
    folder: Path,
    label: str | None = None,
) -> None:
    """Writes graph.csv, with a row for each feature, and graph.png."""
    _, pruned, mask, names, _ = graph = graph_of(spec, state, columns)
    values = np.column_stack([mask, pruned[-1, :-1], pruned[:-1, -1]])
    rows = ([name, *(f"{v:.6g}" for v in row)] for name, row in zip(names, values, strict=True))
    write_csv(folder / "graph.csv", ["feature", "mask", "to_label", "from_label"], rows)
    write_figure(folder / "graph.png", draw_graph(graph, label, records), 100)
