"""iDAG's `graph_learning_rate` and `exact_dag`."""

import jax
import numpy as np
import optax

import idag_jax
from idag_bench.synthetic import random_dag
from idag_jax import Classification, IdagConfig, dag
from idag_jax.algorithms.idag.exact_dag import exact_dag
from idag_jax.algorithms.idag.learned_graph import SPEC
from idag_jax.backbones import MLP
from tests.support import CLASSES, INPUTS, make_batch, stream


def build(optimizer=None, **settings):
    config = IdagConfig(warmup_steps=0, **settings)
    return idag_jax.idag(MLP(()), task=Classification(CLASSES), config=config, optimizer=optimizer)


def test_the_graph_moves_at_its_own_rate_and_without_decay():
    algorithm = build(optax.adamw(1e-4, weight_decay=100), graph_learning_rate=0.05)
    before = algorithm.init(jax.random.key(0), make_batch(0))
    after, _ = jax.jit(algorithm.step)(before, make_batch(0))
    moved = jax.tree.map(lambda old, new: np.abs(new - old), before.params, after.params)
    np.testing.assert_allclose(moved["graph"].positive[-1, :-1], 0.05, rtol=1e-3)  # Adam's first.
    assert 0 < moved["classifier"].kernel.max() < 0.01


def test_both_settings_resume(tmp_path):
    algorithm = build(graph_learning_rate=0.05, exact_dag=True)
    idag_jax.fit(algorithm, stream(), steps=3, checkpoint_dir=tmp_path)
    resumed = idag_jax.fit(algorithm, stream(), steps=6, checkpoint_dir=tmp_path).state
    whole = idag_jax.fit(algorithm, stream(), steps=6).state
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    assert "learning_rate" in whole.hyper


def test_exact_dag_breaks_every_cycle_and_leaves_a_dag_alone():
    rng, cut = np.random.default_rng(0), jax.jit(exact_dag)
    for _ in range(10):
        A = random_dag("random", 12, rng).astype("f")
        np.testing.assert_array_equal(cut(A), A)
        assert dag.is_acyclic(cut(rng.normal(size=A.shape).astype("f")))


def test_it_predicts_from_the_labels_ancestors_alone():
    algorithm, x = build(exact_dag=True), make_batch(0)["x"][:, 0]
    state = algorithm.init(jax.random.key(0), make_batch(0))
    A = np.zeros((INPUTS + 1,) * 2, "f")
    A[-1, 0] = A[0, 1] = A[2, -1] = 1  # 1 → 0 → label → 2
    A[1, 2], A[-1, 3] = 0.2, 0.005  # One closes a cycle, and one is weak.
    state = state.replace(params=state.params | {"graph": dag.Adjacency(A, 0 * A)})
    graph, mask = SPEC.graph(state)
    assert (float(dag.acyclicity(graph)), np.flatnonzero(mask).tolist()) == (0, [0, 1])
    others_changed = x + 100 * (np.arange(INPUTS) > 1).astype("f")
    np.testing.assert_array_equal(*(algorithm.predict(state, each) for each in (x, others_changed)))
