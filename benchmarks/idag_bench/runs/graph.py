"""What a run learned: its graph, or the drift that it removed."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from idag_bench.output import figures
from idag_bench.output.files import write_csv
from idag_jax import State, dag

EDGE_THRESHOLD = 0.01  # Ten of Adam's steps at 1e-3: anything weaker is the optimiser's jitter.


_MOST_NAMED = 10


def graph_of(state: State) -> NDArray[np.floating] | None:
    graph = state.params.get("graph", state.extra.get("graph"))
    return None if graph is None else np.asarray(graph.matrix)


def _mask(state: State, A: NDArray[np.floating]) -> NDArray[np.floating]:
    """As the model uses it: `idag-features` keeps a rescaled one."""
    return np.asarray(
        state.extra["mask"] if "mask" in state.extra else dag.acyclicity_and_mask(A)[1]
    )


def _node_names(state: State, columns: list[str], count: int) -> list[str]:
    """The features are the table's columns if no network comes between."""
    direct = columns and not jax.tree.leaves(state.params["network"])
    return columns if direct else [f"z{index}" for index in range(count)]


def summarize_graph(state: State, columns: list[str]) -> dict[str, Any] | None:
    """h and the mask as the model uses them, and what pruning to an exact DAG would leave."""
    if (A := graph_of(state)) is None:
        return None
    h, (pruned, mask, names) = dag.acyclicity(A), pruned_graph(state, columns)
    kept, strong = np.count_nonzero(pruned), np.count_nonzero(np.abs(A) > EDGE_THRESHOLD)
    strongest = np.argsort(-np.abs(pruned[-1]), kind="stable")[:_MOST_NAMED]
    return {
        "nodes": len(A),
        "h": float(h),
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


def pruned_graph(state: State, columns: list[str]) -> tuple[Any, Any, list[str]]:
    """For a state that has a graph: the exact DAG, the mask, and the features' names."""
    A = graph_of(state)
    assert A is not None
    mask = _mask(state, A)
    return dag.prune(A, EDGE_THRESHOLD), mask, _node_names(state, columns, len(mask))


def save_graph(state: State, columns: list[str], records: figures.Records, folder: Path) -> None:
    """Writes graph.csv, with a row for each feature, and graph.png."""
    pruned, mask, names = pruned_graph(state, columns)
    values = np.column_stack([mask, pruned[-1, :-1], pruned[:-1, -1]])
    rows = ([name, *(f"{v:.6g}" for v in row)] for name, row in zip(names, values, strict=True))
    write_csv(folder / "graph.csv", ["feature", "mask", "to_label", "from_label"], rows)
    figures.learned_graph(pruned, mask, names, records).savefig(folder / "graph.png", dpi=100)


def summarize_drift(state: State, columns: list[str]) -> dict[str, Any] | None:
    """How many directions `idag-drift` removed and, for a table, the columns most in them."""
    if "input_directions" not in state.extra:
        return None
    summary: dict[str, Any] = {
        k: int(state.extra[k]) for k in ("input_directions", "feature_directions")
    }
    summary["columns"] = []
    if columns and summary["input_directions"]:
        weight = np.asarray(state.model_state["drift"]["cleaning"].loadings)
        order = np.argsort(-weight, kind="stable")[:_MOST_NAMED]
        summary["columns"] = [columns[i] for i in order if weight[i] > weight.max() / 2]
    return summary
