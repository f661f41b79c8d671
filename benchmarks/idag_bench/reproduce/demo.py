"""`idag demo`: three methods on a few digits whose colours lie."""

from pathlib import Path

from idag_bench.output import figures
from idag_bench.output.console import show_table
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.graph import EDGE_THRESHOLD
from idag_bench.runs.train import train
from idag_bench.settings.resolve import resolve
from idag_jax import dag

_DATA = "palette-digits"
_METHODS = {"ERM": "erm", "iDAG": "idag", "RICE": "rice"}


def run_demo(out: Path, steps: int | None) -> None:
    settings = {"data": _DATA, "test_domain": "test"}
    length = {} if steps is None else {"steps": steps}
    results, states, records = {}, {}, {}
    for title, algorithm in _METHODS.items():
        config, dataset = resolve(settings | length | {"algorithm": algorithm})
        results[title], fitted = train(config, dataset, out / algorithm)
        states[title], records[title] = fitted.selected, RunFolder(out / algorithm).records()

    picture = out / "demo.png"
    graph = dag.prune(states["iDAG"].params["graph"].matrix, EDGE_THRESHOLD)
    figures.demo(dataset, records, results, graph).savefig(picture, dpi=110)
    print(
        "A small demonstration, not a benchmark: 1,797 handwritten digits and one seed.\n"
        "In training, colour gives the digit away. In the unseen domain it says nothing.\n"
    )
    rows = [
        [title, f"{result['validation_accuracy']:.1%}", f"{result['test_accuracy']:.1%}"]
        for title, result in results.items()
    ]
    show_table(["accuracy", "seen domains", "unseen domain"], rows)
    print(
        "\nAll three train on coloured and on plain digits. Only RICE is told which are twins.\n"
        f"The data, the curves and iDAG's graph are drawn in {picture}"
    )
