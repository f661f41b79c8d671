"""Measures everything in an explanation, as JSON values. The manual describes the keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from idag_bench.applied.explaining.children import child_loadings, measure_children
from idag_bench.applied.explaining.columns import measure_columns
from idag_bench.applied.explaining.pixels import measure_pixels
from idag_bench.applied.explaining.responses import ExplainedModel, draw_examples
from idag_bench.applied.explaining.views import choose_views, measure_views
from idag_bench.output.diagram import Diagram
from idag_bench.runs.children import summarize_children
from idag_bench.runs.evaluation import as_model_classes
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.graph import diagram_of, graph_of
from idag_bench.runs.trained_model import TrainedModel
from idag_data import Dataset, InputError
from idag_jax.core.spec import ModelSpec

Record = dict[str, Any]

_LEAST_CHANGE = 0.2  # For a column to be drawn as a cause, relative to the most used column.


def _graph(
    model: TrainedModel, children: list[Record], columns: list[Record], left_out: bool
) -> Record | None:
    """Returns the learned graph if its nodes are columns, and else one of what the model uses."""
    spec, features = model.config.components.algorithm, model.preparation.encoding.features
    label = model.config.label or "label"
    graph = spec.graph and graph_of(spec, model.state, features)
    if graph and features and graph.names[: len(features)] == features:
        return diagram_of(graph, label)._asdict() | {"learned": True}
    if not (graph or children):
        return None
    effects = {c["name"]: float(np.abs([*c["strengths"].values()]).mean()) for c in children}
    causes = {
        column["column"]: column["change"]
        for column in columns
        if column["change"] > _LEAST_CHANGE * columns[0]["change"]
        and max(map(abs, column["children"]), default=0) < 0.7  # Else it is mostly a child.
    }
    if not columns:
        kept = f"{np.count_nonzero(graph.mask):,} features" if graph else "the other features"
        causes = {f"{kept} of the picture": 1.0}
    return Diagram(label, causes, effects, list(effects) * left_out)._asdict() | {"learned": False}


def _summary(spec: ModelSpec, children: Record | None, result: Record) -> Record:
    """Returns the explanation's `summary` and `report`.

    An earlier release stored no `children` entry, so only the algorithm's report says what such a
    run removed.
    """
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
) -> Record:
    """Returns the explanation of a run's model, measured on a labelled data set."""
    spec, trained = model.config.components.algorithm, folder.description()["train_domains"]
    features = model.preparation.encoding.features
    stored = summarize_children(model.config, model.state, features, trained)
    explained = ExplainedModel(model, folder, stored["count"] if stored else 0)
    with_views, transforms, notes = choose_views(explained, dataset, views)
    drawn = draw_examples(explained, with_views, as_model_classes(model, dataset))
    if not np.isfinite(drawn.responses).all():
        raise InputError("The model's outputs on this data are not all finite numbers.")
    loadings = child_loadings(explained, drawn)
    children = measure_children(explained, drawn, stored["each"] if stored else [], loadings)
    columns = [] if explained.takes_pictures else measure_columns(explained, drawn, loadings)
    pixels = measure_pixels(explained, drawn) if explained.takes_pictures else None
    if explained.takes_pictures and not pixels:
        notes.append("No pixels are marked, because the model's gradient is zero or undefined.")
    if len(columns) < (count := len(model.preparation.encoding.columns)):
        notes.append(f"Of {count:,} columns, the {len(columns)} that correlate most were tried.")
    left_out = bool(stored and stored["left_out"])
    return {
        "algorithm": spec.name,
        "data": model.config.data,
        "classes": list(model.classes),
        "examples": {name: len(examples) for name, examples in drawn.by_domain.items()},
        **_summary(spec, stored, folder.result() or {}),
        "left_out": left_out,
        "children": children,
        "graph": _graph(model, children, columns, left_out),
        "columns": columns,
        "pixels": pixels,
        "views": measure_views(explained, drawn, transforms),
        "notes": notes,
    }
