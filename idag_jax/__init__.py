"""Domain generalization in JAX: iDAG, its DAG layer, the baselines and the training loop."""

from idag_jax import backbones, dag
from idag_jax.algorithm import IdagConfig, idag
from idag_jax.baselines.coral import CoralConfig, coral
from idag_jax.baselines.dann import DannConfig, dann
from idag_jax.baselines.erm import ErmConfig, erm
from idag_jax.baselines.groupdro import GroupDroConfig, groupdro
from idag_jax.baselines.irm import IrmConfig, irm
from idag_jax.baselines.mtl import MtlConfig, mtl
from idag_jax.baselines.vrex import VrexConfig, vrex
from idag_jax.dag import acyclicity, learn_dag, total_effects
from idag_jax.drift import DriftConfig, idag_drift
from idag_jax.features import idag_features
from idag_jax.tasks import Classification, Regression
from idag_jax.training.contract import Algorithm, State
from idag_jax.training.evaluate import evaluate
from idag_jax.training.fit import fit
from idag_jax.training.monitor import FitResult, NonFiniteError
from idag_jax.training.swad import SwadConfig

__all__ = [
    "Algorithm",
    "Classification",
    "CoralConfig",
    "DannConfig",
    "DriftConfig",
    "ErmConfig",
    "FitResult",
    "GroupDroConfig",
    "IdagConfig",
    "IrmConfig",
    "MtlConfig",
    "NonFiniteError",
    "Regression",
    "State",
    "SwadConfig",
    "VrexConfig",
    "acyclicity",
    "backbones",
    "coral",
    "dag",
    "dann",
    "erm",
    "evaluate",
    "fit",
    "groupdro",
    "idag",
    "idag_drift",
    "idag_features",
    "irm",
    "learn_dag",
    "mtl",
    "total_effects",
    "vrex",
]
