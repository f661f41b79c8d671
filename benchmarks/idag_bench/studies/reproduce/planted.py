"""`idag reproduce planted`: whether a mask finds the label's causes, and improves accuracy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.stats import mannwhitneyu

from idag_bench.output.progress import progress_bar
from idag_bench.output.table import Table, spread
from idag_bench.settings.parsing import Settings, build_config, settings_of
from idag_bench.studies.reproduce.experiment import Overrides, SavedResults, percent
from idag_bench.synthetic import Floats, Planted, planted_graph, sample
from idag_jax import Algorithm, AlgorithmSpec, Classification, IdagConfig, State, dag, fit
from idag_jax.algorithms.baselines import erm
from idag_jax.algorithms.idag import inputs, learned_graph
from idag_jax.backbones import MLP
from idag_jax.core.config import check_fields

_VIEWS = ("direct", "mixed")
_BATCH_SIZE = 32
_PROBED_ROWS = 200


@dataclass(frozen=True, kw_only=True)
class PlantedConfig:
    """The experiment's settings. `rows` counts those of each of the four domains."""

    rows: int = 2000
    seeds: int = 3
    first_seed: int = 0
    classes: int = 3
    width: int = 64
    """The hidden layer's width. With 0 the model is linear."""
    steps: int = 1500
    graph_learning_rate: float = 0.01

    def __post_init__(self) -> None:
        check_fields(self, ("rows", "seeds", "steps"))
        if self.classes < 2:
            raise ValueError("classes must be at least 2.")

    @property
    def network(self) -> MLP:
        return MLP((self.width,) if self.width else ())


def _methods(config: PlantedConfig) -> dict[str, tuple[AlgorithmSpec, Algorithm]]:
    """Builds each method on the same network, with the command's defaults for a table."""
    build = {"backbone": config.network, "task": Classification(config.classes)}
    printed = IdagConfig(warmup_steps=0, orient=False)
    exact = replace(printed, graph_learning_rate=config.graph_learning_rate, exact_dag=True)
    settings: dict[str, tuple[AlgorithmSpec, Any]] = {
        "erm": (erm.SPEC, None),
        # It projects the label's children out and does not mask them, so its mask is not scored.
        "idag": (replace(learned_graph.SPEC, graph=None), IdagConfig(warmup_steps=0)),
        "idag, as printed": (learned_graph.SPEC, printed),
        "idag, as printed, own rate, exact DAG": (learned_graph.SPEC, exact),
        "idag-inputs": (inputs.SPEC, None),
    }
    built = {name: (spec, spec(**build, config=c)) for name, (spec, c) in settings.items()}
    unsolved = replace(built["idag-inputs"][1], refitting=None)
    return built | {"idag-inputs, no graph": (erm.SPEC, unsolved)}


def _nodes(spec: AlgorithmSpec, state: State, network: MLP) -> Callable[[Floats], Any]:
    """Returns the function from inputs to the graph's nodes."""
    if spec is inputs.SPEC:
        return lambda x: x @ np.asarray(state.model_state["inputs"]["graph"]["basis"])
    params = {"params": state.params["network"].get("backbone", {})}
    return lambda x: np.asarray(network.apply(params, x))


def mask_auc(nodes: Callable[[Floats], Any], mask: Any, planted: Planted, nudges: Floats) -> float:
    """Returns the AUC with which a mask separates the label's causes from the other latents.

    Each row of `nudges` perturbs one latent. That latent's score is the share of the change in the
    nodes that passes the mask.
    """
    latents = planted.latents[:_PROBED_ROWS, :-1].reshape(-1, len(nudges))
    moved = np.array([np.square(nodes(latents + row) - nodes(latents)).mean(0) for row in nudges])
    shares = (moved @ np.square(mask) / np.maximum(moved.sum(1), 1e-30)).astype(np.float32)
    causes = np.isin(planted.roles, ["parent", "indirect cause"])
    return float(mannwhitneyu(shares[causes], shares[~causes])[0] / causes.sum() / np.sum(~causes))


def _train_once(
    config: PlantedConfig, spec: AlgorithmSpec, algorithm: Algorithm, view: str, seed: int
) -> dict[str, float]:
    """Trains on three domains, and returns the accuracy on the fourth and the graph's scores."""
    rng = np.random.default_rng(seed)
    planted = planted_graph(config.rows, rng, classes=config.classes)
    identity = np.eye(len(planted.roles))
    mixing = planted.mixing if view == "mixed" else identity
    trained, y = planted.latents[:, :-1] @ mixing, planted.y.astype(np.int32)
    mean, scale = trained.mean((0, 1)), trained.std((0, 1))

    def encoded(latents: Floats) -> Floats:
        return ((latents @ mixing - mean) / scale).astype(np.float32)

    x, drawn = encoded(planted.latents), rng.integers(config.rows, size=(config.steps, _BATCH_SIZE))
    state = fit(
        algorithm,
        ({"x": x[rows, :-1], "y": y[rows, :-1]} for rows in drawn),
        seed=seed,
        full_pass=lambda: [{"x": x[:, :-1], "y": y[:, :-1]}],
        log_every=100,
        devices=jax.local_devices()[:1],
    ).state
    predicted = np.argmax(jax.jit(algorithm.predict)(state, x[:, -1]), axis=-1)
    scores = {
        "accuracy": float(np.mean(predicted == y[:, -1])),
        "ceiling": float(np.mean(planted.best[:, -1] == y[:, -1])),
    }
    if spec.graph:
        nodes, (A, mask, *_) = _nodes(spec, state, config.network), spec.graph(state)
        scores["h"] = float(dag.acyclicity(A))
        for name, nudges in (("auc", sample(planted.edges, identity)), ("auc_alone", identity)):
            scores[name] = mask_auc(lambda z: nodes(encoded(z)), np.asarray(mask), planted, nudges)
    return scores


def _cells(runs: list[dict[str, float]]) -> list[str]:
    column = {key: [run[key] for run in runs] for key in runs[0]}
    accuracies = percent(column["accuracy"]), percent(column["ceiling"])
    if "h" not in column:
        return ["", "", "", *accuracies]
    aucs = (spread(column[key], "{:.2f}".format) for key in ("auc", "auc_alone"))
    return [*aucs, f"{max(column['h']):.2g}", *accuracies]


def run(tables: Settings, changes: Overrides, out: Path) -> list[Table]:
    config = build_config(changes.applied_to(tables), PlantedConfig)
    saved, methods, rows = SavedResults(out, settings_of(config)), _methods(config), []
    seeds = range(config.first_seed, config.first_seed + config.seeds)
    with progress_bar("planted", len(_VIEWS) * len(methods)) as advance:
        for view in _VIEWS:
            for name, method in methods.items():
                runs = saved.by_seed(f"{view}, {name}", seeds, _train_once, config, *method, view)
                rows.append([view, name, *_cells(runs)])
                advance(len(rows), "")
    header = ["view", "method", "mask AUC", "AUC, alone", "largest h", "unseen, %", "ceiling, %"]
    notes = [
        "Mask AUC says how well the mask ranks the label's causes above the other latents, by the "
        "share of a change in each that passes it. The latent's effects change with it, but not "
        'for "AUC, alone". The ceiling is the accuracy from the true causes.'
    ]
    return [Table(f"The planted graph, over {config.seeds} seeds", header, rows, notes, 2)]
