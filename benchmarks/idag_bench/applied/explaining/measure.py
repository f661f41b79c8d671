"""Gathers all that explains a run, as plain values. docs/explain.md describes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from idag_bench.applied.explaining.children import child_loadings, measure_children
from idag_bench.applied.explaining.columns import measure_columns
from idag_bench.applied.explaining.pixels import measure_pixels
from idag_bench.applied.explaining.sample import Probe, draw_sample
from idag_bench.applied.explaining.views import choose_views, measure_views
from idag_bench.output.diagram import Diagram
from idag_bench.runs.children import summarize_children
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.graph import diagram_of, graph_of
from idag_bench.runs.predict import as_model_classes
from idag_bench.runs.trained_model import TrainedModel
from idag_data import Dataset, InputError
from idag_jax.core.spec import ModelSpec

_LEAST_USE = 0.2  # Of the most used column's.


def _graph(
    model: TrainedModel,
    children: list[dict[str, Any]],
    columns: list[dict[str, Any]],
    left_out: bool,
) -> dict[str, Any] | None:
    """Gives the run's graph. For nodes that have no names, it gives what the model uses."""
    spec, features = model.config.components.algorithm, model.preparation.encoding.features
    label = model.config.label or "label"
    graph = spec.graph and graph_of(spec, model.state, features)
    if graph and features and graph.names[: len(features)] == features:
        return diagram_of(graph, label)._asdict() | {"learned": True}
    if not (graph or children):
        return None
    effects = {c["name"]: float(np.abs([*c["strengths"].values()]).mean()) for c in children}
    causes = {
        each["column"]: each["change"]
        for each in columns
        if each["change"] > _LEAST_USE * columns[0]["change"]
        and max(map(abs, each["children"]), default=0) < 0.7  # Or it is mostly a child.
    }
    if not columns:
        kept = f"{np.count_nonzero(graph.mask):,} features" if graph else "the other features"
        causes = {f"{kept} of the picture": 1.0}
    return Diagram(label, causes, effects, list(effects) * left_out)._asdict() | {"learned": False}


def _summary(
    spec: ModelSpec, children: dict[str, Any] | None, result: dict[str, Any]
) -> dict[str, Any]:
    """A result with no `children` entry may tell, in the algorithm's report, of what it removed."""
    if not children:
        summary = f"Nothing was removed: {spec.name} does not look for effects of the label."
        return {"summary": summary, "report": None}
    report = (result.get(spec.section) or {}).get("summary") if spec.report else None
    if children["count"] or "children" in result or not report:
        return {"summary": children["summary"], "report": None}
    summary = "This run is of an earlier release: only its own report says what it left out."
    return {"summary": summary, "report": report}


def measure(
    model: TrainedModel, folder: RunFolder, dataset: Dataset, views: Sequence[str] = ()
) -> dict[str, Any]:
    spec, trained = model.config.components.algorithm, folder.description()["train_domains"]
    features = model.preparation.encoding.features
    stored = summarize_children(model.config, model.state, features, trained)
    probe = Probe(model, folder, stored["count"] if stored else 0)
    chosen = choose_views(probe, dataset, views)
    sample = draw_sample(probe, chosen.dataset, as_model_classes(model, dataset))
    if not np.isfinite(sample.responses).all():
        raise InputError("The model's outputs on this data are not all finite numbers.")
    loadings = child_loadings(probe, sample)
    children = measure_children(probe, sample, stored["each"] if stored else [], loadings)
    columns = [] if probe.takes_pictures else measure_columns(probe, sample, loadings)
    pixels = measure_pixels(probe, sample) if probe.takes_pictures else None
    notes = chosen.notes
    if probe.takes_pictures and not pixels:
        notes.append("No pixels are marked, because the model's gradient is zero or undefined.")
    if len(columns) < (count := len(model.preparation.encoding.columns)):
        notes.append(f"Of {count:,} columns, the {len(columns)} that correlate most were tried.")
    left_out = bool(stored and stored["left_out"])
    return {
        "algorithm": spec.name,
        "data": model.config.data,
        "classes": list(model.classes),
        "examples": {name: len(each) for name, each in sample.examples.items()},
        **_summary(spec, stored, folder.result() or {}),
        "left_out": left_out,
        "children": children,
        "graph": _graph(model, children, columns, left_out),
        "columns": columns,
        "pixels": pixels,
        "views": measure_views(probe, sample, chosen),
        "notes": notes,
    }
