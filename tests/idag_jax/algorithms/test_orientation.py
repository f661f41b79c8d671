"""`idag` and `idag-drift` find the label's children, and train and predict without them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import idag_jax
from idag_bench.synthetic import flipping_effects
from idag_jax import Classification, Regression, evaluate, fit
from idag_jax.algorithms.idag import learned_graph
from idag_jax.backbones import MLP
from idag_jax.training import checkpoint
from idag_jax.training.checkpoint import Checkpoints
from tests.support import assert_trees_close, assert_trees_equal


def trained(factory, x, y, task, steps=600, widths=(32,)):
    """On all domains but the last, which is scored."""
    algorithm = factory(MLP(widths), task=task, optimizer=optax.adam(5e-3))
    epoch = [{"x": x[i : i + 100, :-1], "y": y[i : i + 100, :-1]} for i in range(0, len(x), 100)]
    state = fit(algorithm, epoch * steps, steps=steps, full_pass=lambda: epoch).state
    return state, evaluate(algorithm, state, [{"x": x[:, -1], "y": y[:, -1]}])


@pytest.mark.parametrize(("classes", "jitter", "effects"), [(2, 0, 5), (4, 0, 8), (3, 0.8, 3)])
@pytest.mark.slow
def test_strong_effects_that_flip(classes, jitter, effects):
    x, y, ceiling = flipping_effects(
        (6, 6, 6, -6) if jitter else (3, 5, 7, -5),
        3000,
        np.random.default_rng(0),
        classes=classes,
        effects=effects,
        jitter=jitter,
    )
    assert trained(idag_jax.erm, x, y, Classification(classes))[1]["accuracy"] < 0.15
    state, scores = trained(idag_jax.idag_drift, x, y, Classification(classes))
    assert state.extra["input_directions"] >= classes - 1
    assert scores["accuracy"] > ceiling - 0.1


def test_a_colour_that_only_the_network_can_see():
    x, y = colours(8000)
    assert trained(idag_jax.erm, x, y, Classification(2))[1]["accuracy"] < 0.2
    state, scores = trained(idag_jax.idag_drift, x, y, Classification(2))
    assert (state.extra["input_directions"], state.extra["feature_directions"] > 0) == (0, True)
    assert scores["accuracy"] > 0.7


@pytest.mark.parametrize("vectors", [True, False])
def test_regression(vectors):
    """The cause alone allows a loss of 0.25."""
    rng = np.random.default_rng(0)
    cause = rng.normal(size=(4000, 3))
    y = cause + 0.5 * rng.normal(size=cause.shape)
    x = np.stack([cause, y * [1, 2, -2] + rng.normal(size=y.shape)], axis=-1)
    x = x if vectors else x[..., None]
    plain, drift = (
        trained(factory, x, y, Regression(), 1200, (32,) * vectors)[1]["loss"]
        for factory in (idag_jax.erm, idag_jax.idag_drift)
    )
    assert drift < 0.3 < plain / 2


def test_without_drift_it_is_exactly_erm():
    x, y, _ = flipping_effects((2, 2, 2), 1000, np.random.default_rng(0))
    plain, drift = (
        trained(f, x, y, Classification(3), 50) for f in (idag_jax.erm, idag_jax.idag_drift)
    )
    assert_trees_close(drift[0].params, plain[0].params, 1e-6)
    assert drift[1] == pytest.approx(plain[1])


def colours(rows=4000, agreements=(0.9, 0.75, 0.1)):
    """Colored MNIST in miniature. Its inputs are not vectors, so only features show the colour."""
    rng = np.random.default_rng(0)
    shape = rng.random((rows, 3)) < 0.5
    y = shape ^ (rng.random(shape.shape) < 0.25)
    colour = y ^ (rng.random(shape.shape) > agreements)
    x = np.eye(2)[shape * 1][..., :, None] * np.eye(2)[colour * 1][..., None, :]
    return np.float32(x + 0.1 * rng.normal(size=x.shape)), y.astype(np.int32)


def epoch_of(x, y):
    return [{"x": x[i : i + 100, :-1], "y": y[i : i + 100, :-1]} for i in range(0, len(x), 100)]


def small_idag(**options):
    config = idag_jax.IdagConfig(**options.pop("config", {}))
    return idag_jax.idag(
        MLP((16,)), task=Classification(2), config=config, optimizer=optax.adam(5e-3), **options
    )


ORIENTING, PRINTED = small_idag(), small_idag(config={"orient": False})


@pytest.fixture(scope="module")
def oriented():
    x, y = colours()
    return fit(ORIENTING, epoch_of(x, y) * 15, full_pass=epoch_of(x, y)).state


def accuracy(algorithm, state, x, y):
    return evaluate(algorithm, state, [{"x": x[:, -1], "y": y[:, -1]}])["accuracy"]


def test_idag_predicts_from_the_shape_and_algorithm_1_from_the_colour(oriented):
    x, y = colours()
    assert accuracy(ORIENTING, oriented, x, y) > 0.7
    assert accuracy(PRINTED, fit(PRINTED, epoch_of(x, y) * 15).state, x, y) < 0.3


def test_the_child_is_a_node_with_an_edge_from_the_label_and_a_mask_of_zero(oriented):
    A, mask = learned_graph.SPEC.graph(oriented)
    assert (A.shape, mask[-1]) == ((18, 18), 0)
    assert A[16, -1] > 0.5 and not A[:, 16].any()
    assert idag_jax.total_effects(A)[-1, 16] == 0
    x, _ = colours()
    values = ORIENTING.children(oriented, x[:, -1])[:, 0]
    assert abs(np.corrcoef(values, x[:, -1, :, 1].sum(1))[0, 1]) > 0.9


def test_validation_adds_the_evidence_and_prediction_does_not(oriented):
    x, y = colours()
    seen = [{"x": x[:, 0], "y": y[:, 0]}]
    assert evaluate(ORIENTING, ORIENTING.for_validation(oriented), seen)["loss"] < 0.4
    assert evaluate(ORIENTING, oriented, seen)["loss"] > 0.55  # The shape alone allows 0.56.


@pytest.mark.parametrize("averaging", [{}, {"swad": idag_jax.SwadConfig()}, {"average_from": 1}])
def test_nothing_from_before_the_children_were_found_is_selected(averaging):
    x, y = colours()
    result = fit(
        small_idag(config={"warmup_steps": 0}),
        epoch_of(x, y) * 10,
        full_pass=epoch_of(x, y),
        validate=lambda state: -float(state.step),
        **averaging,
    )
    assert (result.averaged_steps[0] if averaging else result.selected.step) > 200


@pytest.mark.parametrize("vectors", [False, True])
def test_with_no_child_it_is_algorithm_1_to_the_bit(vectors):
    x, y = colours(agreements=0.9)
    epoch = epoch_of(x.reshape(len(x), 3, 4) if vectors else x, y)
    found, printed = (fit(each, epoch * 8, full_pass=epoch) for each in (ORIENTING, PRINTED))
    assert found.state.extra["orientation"].passes_left == 0
    assert_trees_equal(found.state.params, printed.state.params)
    assert found.history == printed.history


def test_a_loop_of_ones_own_gives_what_fit_gives_on_a_mesh_and_under_pmap():
    x, y = colours()
    epoch = epoch_of(x, y)
    expected = fit(ORIENTING, epoch * 6, steps=210, full_pass=epoch).state

    def run(algorithm, state, step, outer, refit):
        for count, batch in enumerate((epoch * 6)[:210]):
            state = refit(state) if count % algorithm.refit_every == 0 else state
            state = jax.block_until_ready(step(state, batch)[0])
            state = outer(state) if (count + 1) % algorithm.outer_every == 0 else state
        return state

    first = ORIENTING.init(jax.random.key(0), epoch[0])
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        step = jax.jit(ORIENTING.step)
        on_mesh = run(
            ORIENTING,
            jax.device_put(first, jax.P()),
            lambda state, batch: step(state, jax.device_put(batch, jax.P("rows"))),
            jax.jit(ORIENTING.outer),
            lambda state: idag_jax.refit(ORIENTING, state, lambda: epoch),
        )

    def one(states):
        return jax.tree.map(lambda leaf: np.asarray(leaf)[0, ...], states)

    def both(state):
        return jax.tree.map(lambda leaf: np.stack([leaf] * 2), state)

    mapped = small_idag(axis_name="rows")
    step = jax.pmap(mapped.step, "rows")
    copies = run(
        mapped,
        both(first),
        lambda state, batch: step(state, jax.tree.map(lambda a: np.stack(np.split(a, 2)), batch)),
        jax.pmap(mapped.outer),
        lambda states: both(idag_jax.refit(mapped, one(states), lambda: epoch)),
    )
    for state in (jax.device_get(on_mesh), one(copies)):
        assert state.extra["orientation"].children.count == 1
        found, wanted = (ORIENTING.predict(each, x[:50, 0]) for each in (state, expected))
        assert_trees_close(found, wanted, 0.02)


@pytest.mark.parametrize("stop", [200, 250])
def test_it_resumes_to_the_same_bits(oriented, stop, tmp_path):
    epoch = epoch_of(*colours())
    for steps in (stop, 600):
        state = fit(
            ORIENTING, epoch * 15, steps=steps, full_pass=epoch, checkpoint_dir=tmp_path
        ).state
    assert_trees_equal(state, oriented)


def test_a_checkpoint_that_never_oriented_goes_on_as_it_began(tmp_path):
    epoch = epoch_of(*colours())
    fit(PRINTED, epoch * 8, steps=100, checkpoint_dir=tmp_path)
    resumed = fit(ORIENTING, epoch * 8, full_pass=epoch, checkpoint_dir=tmp_path)
    assert_trees_equal(resumed.state.params, fit(PRINTED, epoch * 8).state.params)


def test_a_version_2_checkpoint_of_idag_drift_predicts_with_its_corrected_head(
    tmp_path, monkeypatch
):
    algorithm, (x, y) = idag_jax.idag_drift(MLP(()), task=Classification(2)), colours()
    state = algorithm.init(jax.random.key(0), epoch_of(x, y)[0])
    head = jax.tree.map(lambda leaf: leaf + 1, state.params["classifier"])
    counts = {"input_directions": np.int32(0), "feature_directions": np.int32(1)}
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 2)
        Checkpoints(tmp_path).save_as_only(state.replace(extra=counts | {"stable_head": head}))
    opened = Checkpoints(tmp_path).restore(0, state)
    assert_trees_close(algorithm.predict(opened, x[:, 0]), head(x[:, 0].reshape(-1, 4)))
    epoch = epoch_of(x, y)
    resumed = fit(algorithm, epoch * 6, full_pass=epoch, checkpoint_dir=tmp_path).state
    assert resumed.extra["orientation"].children.count == 1


def test_the_noise_margin_of_idag_drift_is_a_number_that_a_sweep_can_vary():
    x, y, _ = flipping_effects((3, 6), 2000, np.random.default_rng(0))
    algorithm, batch = idag_jax.idag_drift(MLP((4,)), task=Classification(3)), {"x": x, "y": y}
    state = algorithm.init(jax.random.key(0), batch)
    strict = state.replace(hyper=state.hyper | {"noise_margin": np.float32(1e3)})
    found = (idag_jax.refit(algorithm, each, lambda: [batch]) for each in (state, strict))
    assert [each.extra["input_directions"] for each in found] == [2, 0]


def test_a_backbone_that_fills_in_blanks_gets_them_and_whole_numbers_predict_like_floats():
    class Filling(nn.Module):
        def __call__(self, x):
            return jnp.nan_to_num(x)

    x, y, _ = flipping_effects((1, 3), 1000, np.random.default_rng(0), classes=2)
    algorithm = idag_jax.idag(Filling(), task=Classification(2))
    state = fit(algorithm, [{"x": x, "y": y}]).state
    assert state.extra["orientation"].children.count == 1
    whole = np.arange(10)[None]
    assert_trees_close(algorithm.predict(state, whole), algorithm.predict(state, whole * 1.0))
    assert np.count_nonzero(algorithm.features(state, np.where(whole, whole, np.nan))) == 9


@pytest.mark.parametrize("build", [idag_jax.idag, idag_jax.idag_inputs])
def test_a_child_is_found_in_a_table_with_only_four_distinct_rows(build):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=(3000, 2))
    shape, colour = (y ^ (rng.random(y.shape) < wrong) for wrong in (0.25, [0.1, 0.2]))
    x = np.stack([shape, colour], -1).astype(np.float32)
    algorithm = build(MLP((8,)), task=Classification(2), optimizer=optax.adam(0.02))
    batches = [{"x": x[at : at + 50], "y": y[at : at + 50]} for at in range(0, 3000, 50)]
    state = fit(algorithm, batches).state
    against = np.array([[0, 1], [1, 0]], np.float32)
    assert algorithm.predict(state, against).argmax(1).tolist() == [0, 1]
