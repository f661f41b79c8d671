"""iDAG, its layers and discovery take each constraint by name, or a user's function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import idag_jax
from idag_jax import dag
from idag_jax.backbones import MLP
from idag_jax.dag.constraints import constraint_function
from tests.support import CLASSES, stream


def short_cycles(A):
    M = A * A
    return jnp.trace(M @ M) + jnp.trace(M @ M @ M)


every_constraint = pytest.mark.parametrize(
    "constraint", ["log_det", "polynomial", "spectral", short_cycles]
)


@every_constraint
def test_a_layer_changes_its_h_and_keeps_its_mask(constraint):
    A = np.random.default_rng(0).uniform(0, 0.4, (6, 6)).astype(np.float32) * (1 - np.eye(6))
    z, graph = jnp.ones((2, 5)), dag.Adjacency(jnp.asarray(A), jnp.zeros((6, 6)))
    layer = idag_jax.nnx.DagLayer(5, constraint=constraint, rngs=nnx.Rngs(0))
    layer.graph["positive"][...] = graph.positive
    linen = idag_jax.linen.DagLayer(constraint=constraint).apply({"params": {"graph": graph}}, z)
    for masked, h in (nnx.jit(lambda layer: layer(z))(layer), linen):
        assert h == pytest.approx(float(constraint_function(constraint)(A)), rel=1e-5)
        np.testing.assert_allclose(masked[0], dag.acyclicity_and_mask(A)[1], rtol=1e-4)


@pytest.mark.slow
@every_constraint
def test_idag_breaks_cycles_that_start_outside_log_dets_domain(constraint):
    config = idag_jax.IdagConfig(
        constraint=constraint, warmup_steps=0, outer_every=20, orient=False
    )
    task, batches = idag_jax.Classification(CLASSES), stream()
    algorithm = idag_jax.idag(MLP((4,)), task=task, config=config, optimizer=optax.adam(2e-2))
    state = algorithm.init(jax.random.key(0), next(batches(0)))
    cyclic = dag.project(dag.Adjacency(jnp.full((5, 5), 0.7), jnp.zeros((5, 5))))
    assert dag.log_det(cyclic.matrix) == np.inf
    state = state.replace(params=state.params | {"graph": cyclic})
    result = idag_jax.fit(algorithm, batches, steps=300, state=state, log_every=1)
    assert result.history[0]["h"] == pytest.approx(
        float(constraint_function(constraint)(cyclic.matrix))
    )
    assert dag.acyclicity(result.state.params["graph"].matrix) < 1e-3


@pytest.mark.slow
@every_constraint
def test_discovery_finds_a_chain(constraint):
    X = np.random.default_rng(0).normal(size=(2000, 3)).cumsum(1)
    graph = idag_jax.learn_dag(X, score="least-squares", search=False, constraint=constraint)
    assert np.argwhere(np.abs(graph.adjacency) > 0.3).tolist() == [[1, 0], [2, 1]]


def test_an_unknown_constraint_is_refused_at_once():
    with pytest.raises(ValueError, match="not 'notears'"):
        idag_jax.IdagConfig(constraint="notears")
    with pytest.raises(ValueError, match="not 'notears'"):
        idag_jax.learn_dag(np.eye(3), constraint="notears")
