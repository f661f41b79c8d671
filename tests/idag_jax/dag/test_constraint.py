import jax
import jax.numpy as jnp
import numpy as np
import pytest

from idag_jax import dag


def test_projection_clamps_and_clears_the_diagonal():
    before = dag.Adjacency(jnp.array([[1.0, -2], [3, 4]]), jnp.array([[5.0, 6], [-7, 8]]))
    after = jax.jit(dag.project)(before)
    np.testing.assert_array_equal(after.matrix, [[0, -6], [3, 0]])
    assert after.l1_norm == 9


def test_the_start_is_a_dag_whose_mask_passes_everything():
    h, mask = dag.acyclicity_and_mask(dag.init_adjacency(4).matrix)
    assert h == 0
    np.testing.assert_array_equal(mask, np.ones(4))


def test_outer_updates_by_hand():
    state, seen = dag.init_lagrangian(), []
    for h in (8.0, 4.0, 0.5, 0.25, 0.25):
        state = jax.jit(dag.update_lagrangian)(state, h, dag.Schedule(max_penalty=500.0))
        seen.append((float(state.multiplier), float(state.penalty)))
    assert seen == [(8, 1), (12, 10), (17, 10), (19.5, 100), (44.5, 500)]
    value, slope = jax.value_and_grad(dag.constraint_loss, 1)(state, 2.0)
    assert (value, slope) == (44.5 * 2 + 250 * 4, 44.5 + 500 * 2)


def test_a_dag_leaves_the_lagrangian_alone():
    state = dag.init_lagrangian()
    for _ in range(3):
        state = dag.update_lagrangian(state, jnp.zeros(()), dag.Schedule())
    assert (state.multiplier, state.penalty) == (0, 1)


def test_updates_map_over_trials_in_float64(x64):
    states = jax.vmap(lambda c: dag.init_lagrangian(c, jnp.float64))(jnp.array([1.0, 3.0]))
    update = jax.vmap(dag.update_lagrangian, (0, 0, None))
    after = update(states, jnp.array([1e-12, 2.0]), dag.Schedule())
    assert after.multiplier.dtype == np.float64
    assert after.multiplier.tolist() == pytest.approx([1e-12, 6], rel=1e-14, abs=0)
