"""Domain generalization in JAX: iDAG, its DAG layer, the baselines and the training loop."""

import importlib
from types import ModuleType

from idag_jax import backbones, dag, invariance, linen, optim, testing
from idag_jax.algorithms.baselines.andmask import SPEC as andmask
from idag_jax.algorithms.baselines.arm import SPEC as arm
from idag_jax.algorithms.baselines.causirl_coral import SPEC as causirl_coral
from idag_jax.algorithms.baselines.causirl_mmd import SPEC as causirl_mmd
from idag_jax.algorithms.baselines.cdann import SPEC as cdann
from idag_jax.algorithms.baselines.coral import CoralConfig, coral
from idag_jax.algorithms.baselines.dann import DannConfig, dann
from idag_jax.algorithms.baselines.dfr import SPEC as dfr
from idag_jax.algorithms.baselines.eqrm import SPEC as eqrm
from idag_jax.algorithms.baselines.erm import erm
from idag_jax.algorithms.baselines.fish import SPEC as fish
from idag_jax.algorithms.baselines.fishr import SPEC as fishr
from idag_jax.algorithms.baselines.groupdro import GroupDroConfig, groupdro
from idag_jax.algorithms.baselines.ib_erm import SPEC as ib_erm
from idag_jax.algorithms.baselines.ib_irm import SPEC as ib_irm
from idag_jax.algorithms.baselines.iga import SPEC as iga
from idag_jax.algorithms.baselines.irm import IrmConfig, irm
from idag_jax.algorithms.baselines.jtt import SPEC as jtt
from idag_jax.algorithms.baselines.miro import SPEC as miro
from idag_jax.algorithms.baselines.mixup import SPEC as mixup
from idag_jax.algorithms.baselines.mldg import SPEC as mldg
from idag_jax.algorithms.baselines.mmd import SPEC as mmd
from idag_jax.algorithms.baselines.mtl import MtlConfig, mtl
from idag_jax.algorithms.baselines.rdm import SPEC as rdm
from idag_jax.algorithms.baselines.rsc import SPEC as rsc
from idag_jax.algorithms.baselines.sagnet import SPEC as sagnet
from idag_jax.algorithms.baselines.sandmask import SPEC as sandmask
from idag_jax.algorithms.baselines.sd import SPEC as sd
from idag_jax.algorithms.baselines.selfreg import SPEC as selfreg
from idag_jax.algorithms.baselines.vrex import VrexConfig, vrex
from idag_jax.algorithms.idag.drift import DriftConfig, idag_drift
from idag_jax.algorithms.idag.inputs import InputsConfig, idag_inputs
from idag_jax.algorithms.idag.learned_graph import IdagConfig, idag
from idag_jax.algorithms.idag.losses import contrastive_loss, reconstruction_loss
from idag_jax.algorithms.idag.prototypes import Prototypes, init_prototypes, update_prototypes
from idag_jax.algorithms.idag.solved_graph import idag_features
from idag_jax.algorithms.penalized import penalized
from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Refitting, Solver, State
from idag_jax.core.method import Method
from idag_jax.core.model import init_linear
from idag_jax.core.numerics import masked_mean
from idag_jax.core.spec import AlgorithmSpec, SolverSpec
from idag_jax.core.step import Outcome
from idag_jax.core.tasks import Classification, Regression
from idag_jax.dag import acyclicity, learn_dag, total_effects
from idag_jax.solvers.auto import AutoConfig, auto
from idag_jax.solvers.linear.heads import ProbeConfig, linear_probe, zero_shot
from idag_jax.training.evaluate import evaluate
from idag_jax.training.fit import fit
from idag_jax.training.monitor import FitResult, NonFiniteError, OutOfDataError
from idag_jax.training.refit import refit
from idag_jax.training.swad import SwadConfig

__all__ = [
    "Algorithm",
    "AlgorithmSpec",
    "AutoConfig",
    "Classification",
    "CoralConfig",
    "DannConfig",
    "DriftConfig",
    "ErmConfig",
    "FitResult",
    "GroupDroConfig",
    "IdagConfig",
    "InputsConfig",
    "IrmConfig",
    "Method",
    "MtlConfig",
    "NonFiniteError",
    "OutOfDataError",
    "Outcome",
    "ProbeConfig",
    "Prototypes",
    "Refitting",
    "Regression",
    "Solver",
    "SolverSpec",
    "State",
    "SwadConfig",
    "VrexConfig",
    "acyclicity",
    "andmask",
    "arm",
    "auto",
    "backbones",
    "causirl_coral",
    "causirl_mmd",
    "cdann",
    "contrastive_loss",
    "coral",
    "dag",
    "dann",
    "dfr",
    "eqrm",
    "erm",
    "evaluate",
    "fish",
    "fishr",
    "fit",
    "groupdro",
    "ib_erm",
    "ib_irm",
    "idag",
    "idag_drift",
    "idag_features",
    "idag_inputs",
    "iga",
    "init_linear",
    "init_prototypes",
    "invariance",
    "irm",
    "jtt",
    "learn_dag",
    "linear_probe",
    "linen",
    "masked_mean",
    "miro",
    "mixup",
    "mldg",
    "mmd",
    "mtl",
    "optim",
    "penalized",
    "rdm",
    "reconstruction_loss",
    "refit",
    "rsc",
    "sagnet",
    "sandmask",
    "sd",
    "selfreg",
    "testing",
    "total_effects",
    "update_prototypes",
    "vrex",
    "zero_shot",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `idag_jax.nnx` at first use, because Flax's NNX is slow to import."""
    if name == "nnx":
        return importlib.import_module("idag_jax.nnx")
    raise AttributeError(f"module 'idag_jax' has no attribute {name!r}")
