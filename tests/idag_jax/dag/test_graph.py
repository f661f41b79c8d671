import graphlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from idag_jax import dag


def sorts(A):
    try:
        graphlib.TopologicalSorter({i: np.flatnonzero(row) for i, row in enumerate(A)}).prepare()
    except graphlib.CycleError:
        return False
    return True


@given(seed=st.integers(0, 10**6), threshold=st.floats(0, 2), density=st.floats(0, 1))
def test_pruning_leaves_a_dag_to_which_no_edge_can_return(seed, threshold, density):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(9, 9)) * (rng.random((9, 9)) < density)
    before = A.copy()
    pruned = dag.prune(A, threshold)
    np.testing.assert_array_equal(A, before)
    assert dag.is_acyclic(A) == sorts(A)
    assert sorts(pruned)
    assert ((pruned == 0) | ((pruned == A) & (np.abs(A) > threshold))).all()
    for edge in np.argwhere((np.abs(A) > threshold) & (pruned == 0)):
        restored = pruned.copy()
        restored[*edge] = 1
        assert not sorts(restored)


def test_the_weakest_edge_of_a_cycle_goes():
    pruned = dag.prune([[9, 0, -1], [-3, 0, 0], [0, 2, 0]])
    np.testing.assert_array_equal(pruned, [[0, 0, 0], [-3, 0, 0], [0, 2, 0]])


def test_a_long_weak_cycle_is_still_a_cycle():
    assert not dag.is_acyclic(1e-3 * np.roll(np.eye(50), 1, axis=0))
