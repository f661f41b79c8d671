"""Domain generalization in JAX: iDAG, its DAG layer, the baselines and the training loop."""

from idag_jax import backbones, dag
from idag_jax.algorithm import IdagConfig, idag
from idag_jax.baselines.erm import ErmConfig, erm
from idag_jax.dag import acyclicity, learn_dag, total_effects
from idag_jax.drift import DriftConfig, idag_drift
from idag_jax.features import idag_features
from idag_jax.tasks import Classification, Regression
from idag_jax.training.contract import Algorithm, State
from idag_jax.training.evaluate import evaluate
from idag_jax.training.loop import FitResult, NonFiniteError, fit

__all__ = [
    "Algorithm",
    "Classification",
    "DriftConfig",
    "ErmConfig",
    "FitResult",
    "IdagConfig",
    "NonFiniteError",
    "Regression",
    "State",
    "acyclicity",
    "backbones",
    "dag",
    "erm",
    "evaluate",
    "fit",
    "idag",
    "idag_drift",
    "idag_features",
    "learn_dag",
    "total_effects",
]
