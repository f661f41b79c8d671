"""The DAG layer: plain functions of a weighted adjacency matrix.

As in the paper, ``v = A @ v``: ``A[i, j]`` is the effect of node j on node i.
"""

from idag_jax.dag.acyclicity import acyclicity, acyclicity_and_mask, total_effects
from idag_jax.dag.adjacency import Adjacency, init_adjacency, project
from idag_jax.dag.constraints import low_rank, polynomial
from idag_jax.dag.determinant import log_det
from idag_jax.dag.discovery.learn import learn_dag
from idag_jax.dag.discovery.result import LearnedDag
from idag_jax.dag.graph import is_acyclic, prune
from idag_jax.dag.lagrangian import (
    Lagrangian,
    Schedule,
    constraint_loss,
    init_lagrangian,
    update_lagrangian,
)
from idag_jax.dag.metrics import compare
from idag_jax.dag.power_iteration import Eigenvectors, spectral, spectral_and_state

__all__ = [
    "Adjacency",
    "Eigenvectors",
    "Lagrangian",
    "LearnedDag",
    "Schedule",
    "acyclicity",
    "acyclicity_and_mask",
    "compare",
    "constraint_loss",
    "init_adjacency",
    "init_lagrangian",
    "is_acyclic",
    "learn_dag",
    "log_det",
    "low_rank",
    "polynomial",
    "project",
    "prune",
    "spectral",
    "spectral_and_state",
    "total_effects",
    "update_lagrangian",
]
