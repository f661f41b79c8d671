"""iDAG's appendix B.1: a label, its cause and its effect."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from idag_bench.output.table import Table, spread
from idag_bench.studies.reproduce.saved_figures import SavedFigures
from idag_bench.synthetic import LABEL, LABEL_SETTINGS, cause_label_effect
from idag_jax import learn_dag
from idag_jax.core.config import check_fields

_METHODS = ("regression", "least-squares", "invariance")


@dataclass(frozen=True, kw_only=True)
class SyntheticConfig:
    """Holds the experiment's settings. `rows` counts those of each of the three domains."""

    rows: int = 1000
    seeds: int = 3

    def __post_init__(self) -> None:
        check_fields(self, ("rows", "seeds"))


def _weights(setting: str, method: str, rows: int, seed: int) -> list[float]:
    """Returns the label's fitted weights on its cause and on its effect."""
    X, domains = cause_label_effect(setting, rows, np.random.default_rng(seed))
    if method == "regression":
        return np.linalg.lstsq(X[:, :LABEL], X[:, LABEL])[0].tolist()
    if method == "least-squares":
        return learn_dag(X, score="least-squares").adjacency[LABEL, :LABEL].tolist()
    return learn_dag(X, domains, target=LABEL).adjacency[LABEL, :LABEL].tolist()


def run(config: SyntheticConfig, saved: SavedFigures, out: Path) -> Table:
    rows = []
    for setting, (link, *_) in LABEL_SETTINGS.items():
        rows.append([setting, "the truth (Eq. 26)", f"{link:.2f}", "0.00"])
        for method in _METHODS:
            fit = functools.partial(_weights, setting, method, config.rows)
            found = [
                saved.once(f"{setting}, {method}, {seed}", functools.partial(fit, seed))
                for seed in range(config.seeds)
            ]
            name = method if method == "regression" else f"DAG, {method} score"
            rows.append(["", name, *(spread(own, "{:.2f}".format) for own in np.transpose(found))])
    header = ["setting", "method", "on its cause", "on its effect"]
    return Table(f"The label's weights, over {config.seeds} seeds", header, rows, text_columns=2)
