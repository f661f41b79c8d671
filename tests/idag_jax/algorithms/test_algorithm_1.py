"""iDAG's step against the paper's Algorithm 1, written out in NumPy loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from scipy.special import logsumexp

import idag_jax
from idag_jax import Classification, IdagConfig, dag
from idag_jax.backbones import MLP
from idag_jax.core.model import Linear
from tests.support import CLASSES, DOMAINS, INPUTS, assert_trees_close, make_batch, stream


def build(backbone=None, optimizer=None, **options):
    config = IdagConfig(**{"warmup_steps": 0} | options)
    return idag_jax.idag(
        backbone or MLP(widths=()), task=Classification(CLASSES), config=config, optimizer=optimizer
    )


def unit(v):
    return v / np.linalg.norm(v, axis=-1, keepdims=True)


def mid_training(algorithm):
    rng = np.random.default_rng(0)
    state = algorithm.init(jax.random.key(0), make_batch(0))
    parts = rng.uniform(0, 0.7, (2, INPUTS + 1, INPUTS + 1)).astype("f")
    banks = jax.tree.map(
        lambda p: unit(rng.normal(size=p.shape)).astype("f"), state.extra["prototypes"]
    )
    return state.replace(
        params=state.params | {"graph": dag.project(dag.Adjacency(*parts))},
        extra={"prototypes": banks, "lagrangian": dag.Lagrangian(*jnp.array([2.0, 10.0, 1.0]))},
    )


def cross_entropy(head, features, label):
    logits = features @ np.asarray(head.kernel) + np.asarray(head.bias)
    return logsumexp(logits) - logits[label]


def by_the_paper(state, batch, config):
    A = np.asarray(state.params["graph"].matrix, np.float64)
    P = scipy.linalg.expm(A * A)
    rows = [(batch["x"][i, e], batch["y"][i, e], e) for i, e in np.ndindex(batch["y"].shape)]
    raw = [unit(z) for z, _, _ in rows]
    masked = [unit(z * P[-1, :-1]) for z, _, _ in rows]

    def moved(prototype, members):
        kept = config.prototype_momentum ** len(members)
        return unit(kept * prototype + (1 - kept) * np.mean(members, 0)) if members else prototype

    nu, mu = (np.array(bank, np.float64) for bank in state.extra["prototypes"])
    for c in range(CLASSES):
        mu[c] = moved(mu[c], [masked[i] for i, row in enumerate(rows) if row[1] == c])
        for e in range(DOMAINS):
            nu[e, c] = moved(nu[e, c], [raw[i] for i, row in enumerate(rows) if row[1:] == (c, e)])

    def contrast(features, banks):
        total = 0
        for i, (_, c, e) in enumerate(rows):
            pool = [*banks[e], *features[:i], *features[i + 1 :]]
            denominator = sum(np.exp(features[i] @ k / config.temperature) for k in pool)
            total -= np.log(np.exp(features[i] @ banks[e][c] / config.temperature) / denominator)
        return total / len(rows)

    means, errors = nu.mean(0), []
    for e, c in np.ndindex(DOMAINS, CLASSES):
        if config.label_code == "index":
            rebuilt = (A @ np.append(nu[e, c], c))[:-1]
        else:
            code = (means[c] - means.mean(0)) / means.std(0)
            rebuilt = np.array([A[j] @ np.append(nu[e, c], code[j]) for j in range(INPUTS)])
        causes = (A if config.prototype_mask == "parents" else P)[-1, :-1]
        distance = np.linalg.norm(rebuilt - nu[e, c])
        distance = 1 - unit(rebuilt) @ nu[e, c] if config.reconstruction == "cosine" else distance
        head = state.params["prototype_classifier"]
        errors.append(distance + cross_entropy(head, causes * nu[e, c], c))

    h = np.trace(P) - len(A)
    classifier = state.params["classifier"]
    terms = {
        "supervised": np.mean([cross_entropy(classifier, z * P[-1, :-1], c) for z, c, _ in rows]),
        "reconstruction": np.mean(errors) if config.reconstruction == "cosine" else np.sum(errors),
        "constraint": 2 * h + 10 / 2 * h**2,
        "sparsity": sum(np.sum(part) for part in state.params["graph"]),
        "in_domain": contrast(raw, nu),
        "cross_domain": contrast(masked, [mu] * DOMAINS),
    }
    loss = sum(getattr(config, f"{name}_weight", 1) * value for name, value in terms.items())
    return terms | {"loss": loss, "h": h}, nu, mu


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reconstruction": "cosine", "prototype_mask": "ancestors", "label_code": "index"},
        {"in_domain_weight": 0.3, "cross_domain_weight": 1.7, "reconstruction_weight": 0.5},
    ],
)
def test_every_term_equals_a_plain_loop(options):
    algorithm, batch = build(**options), make_batch(1)
    state = mid_training(algorithm)
    after, metrics = jax.jit(algorithm.step)(state, batch)
    expected, nu, mu = by_the_paper(state, batch, IdagConfig(**options))
    assert_trees_close({name: metrics[name] for name in expected}, expected, 2e-5)
    assert_trees_close(tuple(after.extra["prototypes"]), (nu, mu), 1e-6)
    for part in after.params["graph"]:
        assert part.min() == 0
        assert not np.diag(part).any()


def test_absent_classes_are_untouched_and_unseen_ones_ignored():
    algorithm, batch = build(), make_batch(1)
    batch["y"][:, 0], batch["y"][:, 1] = 0, 1
    for state in (mid_training(algorithm), algorithm.init(jax.random.key(0), batch)):
        after, metrics = jax.jit(algorithm.step)(state, batch)
        old, new = state.extra["prototypes"], after.extra["prototypes"]
        assert np.any(old.in_domain != new.in_domain, -1).tolist() == [[1, 0, 0], [0, 1, 0]]
        assert np.any(old.cross_domain != new.cross_domain, -1).tolist() == [1, 1, 0]
    assert metrics["reconstruction"] == pytest.approx(2 * (1 + np.log(CLASSES)), abs=0.6)


def test_the_order_of_the_classes_does_not_matter():
    algorithm = build(MLP((6,)), optax.sgd(0.05))
    renamed = np.array([2, 0, 1], np.int32)
    order = np.argsort(renamed)
    first = algorithm.init(jax.random.key(0), make_batch(0))
    heads = {
        name: Linear(first.params[name].kernel[:, order], first.params[name].bias[order])
        for name in ("classifier", "prototype_classifier")
    }
    second, step = first.replace(params=first.params | heads), jax.jit(algorithm.step)
    for batch in map(make_batch, range(10)):
        first, _ = step(first, batch)
        second, _ = step(second, batch | {"y": renamed[batch["y"]]})
    assert np.any(first.params["graph"].matrix[:-1, -1])
    assert_trees_close(second.params["graph"], first.params["graph"])
    x = batch["x"][:, 0]
    assert_trees_close(algorithm.predict(second, x)[:, renamed], algorithm.predict(first, x))


def test_warm_up_leaves_the_graph_and_the_lagrangian_alone():
    algorithm = build(warmup_steps=2)
    state = start = mid_training(algorithm)
    step = jax.jit(algorithm.step)
    for index in range(2):
        state, metrics = step(state, make_batch(index))
        state = algorithm.outer(state)
        assert metrics["loss"] == pytest.approx(metrics["supervised"] + metrics["in_domain"])
    assert_trees_close(state.params["graph"], start.params["graph"], 0)
    assert state.extra["lagrangian"] == start.extra["lagrangian"]
    state = algorithm.outer(step(state, make_batch(2))[0])
    h = dag.acyclicity(state.params["graph"].matrix)
    assert h != metrics["h"]
    assert state.extra["lagrangian"].multiplier == pytest.approx(2 + 10 * h)


@pytest.mark.parametrize("detach", [True, False])
def test_the_batch_reaches_the_graph_only_through_an_attached_mask(detach):
    algorithm = build(detach_mask=detach, warmup_steps=5)
    state = algorithm.init(jax.random.key(0), make_batch(0))
    after, _ = jax.jit(algorithm.step)(state, make_batch(0))
    assert np.array_equal(after.params["graph"].matrix, state.params["graph"].matrix) == detach


def test_a_feature_that_is_no_ancestor_has_no_say():
    algorithm = build()
    state = algorithm.init(jax.random.key(0), make_batch(0))
    graph = state.params["graph"]
    graph = graph._replace(positive=graph.positive.at[-1, 0].set(0).at[0, -1].set(1))
    state = state.replace(params=state.params | {"graph": graph})
    assert np.any(algorithm.predict(state, np.eye(INPUTS)), -1).tolist() == [0, 1, 1, 1, 1]


def test_the_outer_loop_drives_h_down():
    algorithm = build(outer_every=25, optimizer=optax.adam(1e-2))
    history = idag_jax.fit(algorithm, stream(size=16), steps=600).history
    assert history[-1]["h"] < max(record["h"] for record in history) / 100


@pytest.mark.slow
def test_training_stays_finite_at_1025_nodes():
    algorithm = build(MLP((1024,)), bottleneck=0, outer_every=5)
    result = idag_jax.fit(algorithm, stream(), steps=20, devices=jax.devices()[:1])
    assert result.state.params["graph"].matrix.shape == (1025, 1025)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.state))
    assert result.history[-1]["h"] > 0


@pytest.mark.parametrize(
    ("width", "bottleneck", "nodes"), [(390, None, 391), (600, None, 513), (9, 4, 5)]
)
def test_the_bottleneck_sets_the_graphs_size(width, bottleneck, nodes):
    algorithm = build(MLP((width,)), bottleneck=bottleneck)
    state = jax.eval_shape(algorithm.init, jax.random.key(0), make_batch(0))
    assert state.params["graph"].positive.shape == (nodes, nodes)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"prototype_momentum": 1}, {"reconstruction": "l1"}]
)
def test_impossible_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        IdagConfig(**options)
