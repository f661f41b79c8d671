"""A run's result, for reading in a terminal."""

from typing import Any

from idag_bench.console import show_table


def _show_graphs(result: dict[str, Any], models: dict[str, Any]) -> None:
    print(f"\nGraph of {result['graph']['nodes']} nodes; peak h {result['peak_h']:.3g}")
    graphs = [model["graph"] for model in models.values()]
    counts = {
        "edges kept": "edges_kept",
        f"pruned as weak (≤ {graphs[0]['threshold']})": "edges_pruned_as_weak",
        "pruned from cycles": "edges_pruned_from_cycles",
        "label's parents": "label_parents",
        "label's children": "label_children",
    }
    rows = [["h before pruning", *(f"{graph['h']:.3g}" for graph in graphs)]]
    rows += [[name, *(f"{graph[key]:,}" for graph in graphs)] for name, key in counts.items()]
    rows += [
        [f"mask {key}", *(f"{graph['mask'][key]:.3g}" for graph in graphs)]
        for key in graphs[0]["mask"]
    ]
    show_table(["", *models], rows)


def show_result(result: dict[str, Any]) -> None:
    models = {f"step {result['step']} (selected)": result}
    if result["last"]["step"] != result["step"]:
        models[f"step {result['last']['step']} (last)"] = result["last"]
    print(f"Accuracy of {result['algorithm']} on {result['data']}")
    rows = [
        [
            name,
            "unseen" if name == result["test_domain"] else "validation",
            f"{scores['examples']:,}",
            *(f"{model['accuracy'][name]:.1%}" for model in models.values()),
        ]
        for name, scores in result["scores"].items()
    ]
    show_table(["domain", "role", "examples", *models], rows, text_columns=2)
    if result["graph"]:
        _show_graphs(result, models)
