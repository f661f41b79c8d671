"""What an iDAG state's graph has become."""

from typing import Any

import numpy as np

from idag_jax import State, dag

EDGE_THRESHOLD = 0.01  # Ten of Adam's steps at 1e-3: anything weaker is the optimiser's jitter.


def summarize_graph(state: State) -> dict[str, Any] | None:
    """h and the mask as the model uses them, and what pruning to an exact DAG would leave."""
    if "graph" not in state.params:
        return None
    A = np.asarray(state.params["graph"].matrix)
    h, mask = (np.asarray(value) for value in dag.acyclicity_and_mask(A))
    pruned = dag.prune(A, EDGE_THRESHOLD)
    kept, strong = np.count_nonzero(pruned), np.count_nonzero(np.abs(A) > EDGE_THRESHOLD)
    return {
        "nodes": len(A),
        "h": float(h),
        "threshold": EDGE_THRESHOLD,
        "edges_kept": int(kept),
        "edges_pruned_as_weak": int(np.count_nonzero(A) - strong),
        "edges_pruned_from_cycles": int(strong - kept),
        "label_parents": int(np.count_nonzero(pruned[-1])),
        "label_children": int(np.count_nonzero(pruned[:, -1])),
        "mask": {
            "min": float(mask.min()),
            "median": float(np.median(mask)),
            "max": float(mask.max()),
            "std": float(mask.std()),
        },
    }
