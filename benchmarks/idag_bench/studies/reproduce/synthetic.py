"""iDAG's appendix B.1: a label, its cause and its effect."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from idag_bench.output.table import Table, spread
from idag_bench.settings.parsing import Settings, build_config, settings_of
from idag_bench.studies.reproduce.experiment import Overrides, SavedResults
from idag_bench.synthetic import LABEL, LABEL_SETTINGS, cause_label_effect
from idag_jax import learn_dag
from idag_jax.core.config import check_fields

_METHODS = ("regression", "least-squares", "invariance")


@dataclass(frozen=True, kw_only=True)
class SyntheticConfig:
    """The experiment's settings. `rows` counts those of each of the three domains."""

    rows: int = 1000
    seeds: int = 3

    def __post_init__(self) -> None:
        check_fields(self, ("rows", "seeds"))


def _weights(config: SyntheticConfig, setting: str, method: str, seed: int) -> list[float]:
    """Returns the label's fitted weights on its cause and on its effect."""
    X, domains = cause_label_effect(setting, config.rows, np.random.default_rng(seed))
    if method == "regression":
        return np.linalg.lstsq(X[:, :LABEL], X[:, LABEL])[0].tolist()
    if method == "least-squares":
        return learn_dag(X, score="least-squares").adjacency[LABEL, :LABEL].tolist()
    return learn_dag(X, domains, target=LABEL).adjacency[LABEL, :LABEL].tolist()


def run(tables: Settings, changes: Overrides, out: Path) -> list[Table]:
    config = build_config(changes.applied_to(tables), SyntheticConfig)
    saved, seeds, rows = SavedResults(out, settings_of(config)), range(config.seeds), []
    for setting, (link, *_) in LABEL_SETTINGS.items():
        rows.append([setting, "the truth (Eq. 26)", f"{link:.2f}", "0.00"])
        for method in _METHODS:
            fits = saved.by_seed(f"{setting}, {method}", seeds, _weights, config, setting, method)
            name = method if method == "regression" else f"DAG, {method} score"
            rows.append(["", name, *(spread(w, "{:.2f}".format) for w in np.transpose(fits))])
    header = ["setting", "method", "on its cause", "on its effect"]
    return [Table(f"The label's weights, over {config.seeds} seeds", header, rows, text_columns=2)]
