"""The planted graph: does a method's mask find the label's causes, and does that pay off?"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.stats import mannwhitneyu

from idag_bench.output.progress import counting
from idag_bench.output.table import Table, spread
from idag_bench.studies.reproduce.saved_figures import SavedFigures
from idag_bench.synthetic import Floats, Planted, planted_graph, sample
from idag_jax import Algorithm, AlgorithmSpec, Classification, IdagConfig, State, dag, fit
from idag_jax.algorithms.baselines import erm
from idag_jax.algorithms.idag import inputs, learned_graph
from idag_jax.backbones import MLP
from idag_jax.core.config import check_fields

_VIEWS = ("direct", "mixed")
_BATCH_SIZE = 32
_PROBED_ROWS = 200
_WITHOUT_GRAPH = "idag-inputs, no graph"


@dataclass(frozen=True, kw_only=True)
class PlantedConfig:
    """Holds the experiment's settings. `rows` counts those of each of the four domains."""

    rows: int = 2000
    seeds: int = 3
    first_seed: int = 0
    classes: int = 3
    width: int = 64
    """Of the hidden layer. With 0 the model is linear."""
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
    own = dataclasses.replace(
        printed, graph_learning_rate=config.graph_learning_rate, exact_dag=True
    )
    settings: dict[str, tuple[AlgorithmSpec, Any]] = {
        "erm": (erm.SPEC, None),
        # Its children are explained away, and not masked, so the mask says nothing of them.
        "idag": (dataclasses.replace(learned_graph.SPEC, graph=None), IdagConfig(warmup_steps=0)),
        "idag, as printed": (learned_graph.SPEC, printed),
        "idag, as printed, own rate, exact DAG": (learned_graph.SPEC, own),
        "idag-inputs": (inputs.SPEC, None),
    }
    built = {name: (spec, spec(**build, config=each)) for name, (spec, each) in settings.items()}
    unsolved = dataclasses.replace(built["idag-inputs"][1], refitting=None)
    return built | {_WITHOUT_GRAPH: (erm.SPEC, unsolved)}


def _nodes(spec: AlgorithmSpec, state: State, network: MLP) -> Callable[[Floats], Any]:
    """Returns the function from inputs to the graph's nodes."""
    if spec is inputs.SPEC:
        return lambda x: x @ np.asarray(state.model_state["inputs"]["graph"]["basis"])
    params = {"params": state.params["network"].get("backbone", {})}
    return lambda x: np.asarray(network.apply(params, x))


def mask_auc(nodes: Callable[[Floats], Any], mask: Any, planted: Planted, nudges: Floats) -> float:
    """Adds each row of `nudges` to the latents, and finds the share of it that passes the mask.

    Returns the chance that a cause's share is above an effect's or noise's. A tie counts a half.
    """
    latents = planted.latents[:_PROBED_ROWS, :-1].reshape(-1, len(nudges))
    moved = np.array([np.square(nodes(latents + each) - nodes(latents)).mean(0) for each in nudges])
    shares = (moved @ np.square(mask) / np.maximum(moved.sum(1), 1e-30)).astype(np.float32)
    causes = np.isin(planted.roles, ["parent", "indirect cause"])
    return float(mannwhitneyu(shares[causes], shares[~causes])[0] / causes.sum() / np.sum(~causes))


def _trial(
    config: PlantedConfig, spec: AlgorithmSpec, algorithm: Algorithm, view: str, seed: int
) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    planted = planted_graph(config.rows, rng, classes=config.classes)
    alone = np.eye(len(planted.roles))
    mixing = planted.mixing if view == "mixed" else alone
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
    figures = {
        "accuracy": float(np.mean(predicted == y[:, -1])),
        "ceiling": float(np.mean(planted.best[:, -1] == y[:, -1])),
    }
    if spec.graph:
        nodes, (A, mask, *_) = _nodes(spec, state, config.network), spec.graph(state)
        figures["h"] = float(dag.acyclicity(A))
        for name, nudges in (("auc", sample(planted.edges, alone)), ("auc_alone", alone)):
            figures[name] = mask_auc(lambda z: nodes(encoded(z)), np.asarray(mask), planted, nudges)
    return figures


def _cells(found: list[dict[str, float]]) -> list[str]:
    def column(key: str, text: Callable[[float], str]) -> str:
        return spread([each[key] for each in found], text) if key in found[0] else ""

    h = f"{max(each['h'] for each in found):.2g}" if "h" in found[0] else ""
    aucs = (column(key, "{:.2f}".format) for key in ("auc", "auc_alone"))
    return [*aucs, h, *(column(key, lambda v: f"{100 * v:.1f}") for key in ("accuracy", "ceiling"))]


def run(config: PlantedConfig, saved: SavedFigures, out: Path) -> Table:
    methods, rows = _methods(config), list[list[str]]()
    seeds = range(config.first_seed, config.first_seed + config.seeds)
    with counting("planted", len(_VIEWS) * len(methods)) as advance:
        for view in _VIEWS:
            for name, method in methods.items():
                trial = functools.partial(_trial, config, *method, view)
                found = [
                    saved.once(f"{view}, {name}, {seed}", functools.partial(trial, seed))
                    for seed in seeds
                ]
                rows.append([view, name, *_cells(found)])
                advance(len(rows), "")
    header = ["view", "method", "mask AUC", "AUC, alone", "largest h", "unseen, %", "ceiling, %"]
    notes = [
        "Mask AUC ranks the latents by the share of a nudge that passes the mask, as the causes "
        "further down follow it. AUC, alone, holds those still. The ceiling uses the true causes."
    ]
    return Table(f"The planted graph, over {config.seeds} seeds", header, rows, notes, 2)
