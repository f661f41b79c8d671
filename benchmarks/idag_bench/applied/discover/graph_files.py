"""A discovered graph in the formats that other tools read."""

from pathlib import Path

import networkx

from idag_bench.output.files import write_text
from idag_jax.dag import LearnedDag


def _quoted(name: str) -> str:
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def as_dot(graph: networkx.DiGraph) -> str:
    """The weight is the label, since DOT's own `weight` is for layout and cannot be negative."""
    lines = [_quoted(node) for node in graph]
    for cause, effect, facts in graph.edges(data=True):
        style = "solid" if facts["settled"] else "dashed"
        looks = f'[label="{facts["weight"]:.3g}", style={style}]'
        lines.append(f"{_quoted(cause)} -> {_quoted(effect)} {looks}")
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def write(found: LearnedDag, out: Path) -> None:
    graph = found.to_networkx()
    write_text(out / "graph.gml", "".join(f"{line}\n" for line in networkx.generate_gml(graph)))
    write_text(out / "graph.dot", as_dot(graph))
