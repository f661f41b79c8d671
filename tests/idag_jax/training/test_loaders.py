"""`fit` and `evaluate` on other libraries' loaders, on flat batches and on nested inputs."""

import itertools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import idag_jax
from idag_data.pipeline.runtime import tensorflow
from idag_jax import Classification, OutOfDataError, Regression, evaluate, fit
from idag_jax.backbones import MLP
from idag_jax.training import hosts
from idag_jax.training.checkpoint import Checkpoints
from idag_jax.training.regrouping import padded_size, regrouped, regrouped_in_step
from tests.support import CLASSES, Awkward, assert_trees_close, assert_trees_equal, make_batch

TASK = Classification(CLASSES)
ERM = idag_jax.erm(MLP((4,)), task=TASK)
NAMES = np.array(["art", "photo", "sketch"])

_rng = np.random.default_rng(0)
Y, DOMAIN = _rng.integers(CLASSES, size=46), _rng.integers(3, size=46)
X = _rng.normal(size=(46, 5)) + 3 * np.eye(5)[Y]


def flat_batches(domain=NAMES[DOMAIN], x=X, y=Y):
    parts = (slice(start, start + 12) for start in range(0, len(y), 12))
    return [{"x": x[rows], "y": y[rows], "domain": domain[rows]} for rows in parts]


def from_tf_data():
    return tensorflow().data.Dataset.from_tensor_slices((X, Y, NAMES[DOMAIN])).batch(12)


def from_torch():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    examples = [(x[row], int(Y[row]), str(NAMES[DOMAIN[row]])) for row in range(len(Y))]
    return torch.utils.data.DataLoader(examples, batch_size=12)


def from_grain():
    grain = pytest.importorskip("grain")
    examples = [
        {"x": X[row], "y": Y[row], "domain": str(NAMES[DOMAIN[row]]), "file": f"{row}.png"}
        for row in range(len(Y))
    ]
    return grain.MapDataset.source(examples).batch(12)


@pytest.mark.parametrize(
    "make",
    [pytest.param(make, marks=pytest.mark.slow) for make in (from_tf_data, from_torch, from_grain)],
)
def test_a_librarys_loader_gives_what_its_arrays_give(make, tmp_path):
    loader, expected = make(), fit(ERM, flat_batches())
    fit(ERM, loader, steps=2, checkpoint_dir=tmp_path)
    resumed = fit(ERM, loader, checkpoint_dir=tmp_path)
    assert resumed.domains == expected.domains == tuple(NAMES)
    assert_trees_equal(resumed.state, expected.state)
    assert_trees_equal(fit(ERM, lambda start: loader).state, expected.state)
    scores = evaluate(ERM, resumed.state, loader)
    assert scores == pytest.approx(evaluate(ERM, resumed.state, [(X, Y)]))


def test_regrouping_keeps_each_example_once_under_its_domain():
    batch = {"x": {"row": np.arange(46)}, "y": Y, "domain": DOMAIN, "mask": np.arange(46) != 7}
    (grouped,) = regrouped([batch], (2, 5, 0, 1), multiple_of=3)
    assert grouped["mask"].shape == (33, 4)
    for position, domain in enumerate((2, 5, 0, 1)):
        real = grouped["mask"][:, position]
        rows = np.flatnonzero((domain == DOMAIN) & batch["mask"])
        assert grouped["x"]["row"][real, position].tolist() == rows.tolist()
    np.testing.assert_array_equal(grouped["y"], Y[grouped["x"]["row"]])
    assert 7 not in grouped["x"]["row"]


def test_random_batches_have_few_shapes():
    counts = np.random.default_rng(0).multinomial(96, [1 / 3] * 3, size=5000)
    assert {padded_size(list(row), 8) for row in counts} == {32, 48, 64}


def test_processes_agree_on_a_shape_and_wait_for_the_longest(monkeypatch):
    other = iter([[20, 1, 0], [2, 2, 2], []])
    monkeypatch.setattr(hosts, "all_gather", lambda own: [own, next(other)])
    (first, *_) = flat_batches(DOMAIN)
    batches = list(regrouped_in_step([first], (0, 1, 2), 1, first))
    assert [(len(batch["y"]), batch["mask"].sum()) for batch in batches] == [(32, 12), (2, 0)]


def test_a_balanced_flat_batch_trains_as_its_grouped_form_does():
    algorithm = idag_jax.coral(Awkward(), task=TASK)
    grouped = [make_batch(step, size=6) for step in range(2)]
    flat = [(b["x"].reshape(12, -1), b["y"].ravel(), np.tile([0, 3], 6)) for b in grouped]
    assert_trees_close(fit(algorithm, flat).state, fit(algorithm, grouped).state, 1e-5)


def late_domain(start=0):
    """The domain 1 first comes after all that `fit` reads ahead."""
    for step in range(start, 104):
        yield X[:12], Y[:12], np.arange(12) % 2 * 2 if step < 102 else np.arange(12) % 3


def test_a_late_domain_needs_to_be_announced():
    with pytest.raises(ValueError, match=r"domain 1, which is not among .*\[0, 2\].*domains="):
        fit(ERM, late_domain)
    assert fit(ERM, late_domain, domains=[2, 1, 0]).domains == (2, 1, 0)
    told = idag_jax.erm(MLP((4,)), task=TASK, num_domains=3)
    assert fit(told, late_domain).domains == (0, 1, 2)
    with pytest.raises(ValueError, match="should be 4 domains, but the first 4 batches have 3"):
        fit(ERM, flat_batches(), domains=4)


def test_a_resumed_run_keeps_the_positions_of_its_domains(tmp_path):
    algorithm = idag_jax.groupdro(MLP((4,)), task=TASK)
    batches = flat_batches(np.where(np.arange(46) < 24, NAMES[DOMAIN], "sketch"))
    fit(algorithm, batches, steps=2, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="began with the domains"):
        fit(algorithm, batches, domains=NAMES[::-1], checkpoint_dir=tmp_path)
    resumed = fit(algorithm, lambda start: batches[start:], checkpoint_dir=tmp_path)
    assert_trees_equal(resumed.state, fit(algorithm, batches).state)


def test_a_flat_pass_serves_a_method_that_needs_one():
    algorithm, batches = idag_jax.linear_probe(task=TASK), flat_batches()
    grouped = list(regrouped(batches, tuple(NAMES), 2))
    expected = fit(algorithm, grouped, steps=1).state
    assert_trees_close(fit(algorithm, grouped, steps=1, full_pass=batches).state, expected)
    with pytest.raises(ValueError, match="read many times"):
        fit(algorithm, batches, full_pass=iter(batches))


def test_batches_with_no_domain_are_one_domain_with_a_warning():
    algorithm = idag_jax.erm(MLP(()), task=Regression())
    with pytest.warns(UserWarning, match="one domain"):
        state = fit(algorithm, [(X, X[:, :1])]).state
    assert evaluate(algorithm, state, [(X, X[:, :1])])["examples"] == 46
    with pytest.raises(ValueError, match="should be 3 domains"):
        fit(algorithm, [(X, X[:, 0])], domains=3)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([(X[0], Y[0], 0)], "single examples"),
        ([X], "must be a dict"),
        ([(X, NAMES[Y], DOMAIN)], "y must hold numbers"),
        ([(X, Y, DOMAIN[:5])], "46 rows, but 5"),
        ([(X, Y, DOMAIN / 2)], "an integer or a name"),
    ],
)
def test_a_mistaken_batch_is_explained(batches, message):
    with pytest.raises(ValueError, match=message):
        fit(ERM, batches)


def test_running_out_of_data_is_an_error_that_loses_nothing(tmp_path):
    for _ in range(2):
        with pytest.raises(OutOfDataError, match=r"after step 4 of 6.*\.repeat\(\)") as caught:
            fit(ERM, flat_batches(), steps=6, checkpoint_dir=tmp_path)
        assert Checkpoints(tmp_path).steps() == [caught.value.result.state.step] == [4]
    resumed = fit(ERM, itertools.cycle(flat_batches()), steps=6, checkpoint_dir=tmp_path)
    assert_trees_equal(resumed.state, fit(ERM, flat_batches() * 2, steps=6).state)


def test_validation_scores_join_the_record_of_their_step():
    logged, options = [], {"validate_every": 3, "log_every": 1}
    result = fit(
        ERM,
        flat_batches(),
        validate=lambda state: {"accuracy": 1.0, "loss": int(state.step)},
        select_by="loss",
        log=lambda record: logged.append(dict(record)),
        **options,
    )
    assert logged == result.history
    assert all("loss" in record for record in logged)
    assert [record.get("validation_loss") for record in logged] == [None, None, 3, 4]
    assert (logged[2]["validation"], result.selected.step) == (-3, 3)
    plain = fit(ERM, flat_batches(), validate=lambda state: 0.5, **options)
    assert [record.get("validation") for record in plain.history] == [None, None, 0.5, 0.5]


def test_evaluation_takes_batches_with_a_domain_axis():
    state = fit(ERM, flat_batches()).state
    expected = pytest.approx(evaluate(ERM, state, [(X, Y)]))
    assert evaluate(ERM, state, regrouped(flat_batches(), tuple(NAMES), 1)) == expected
    assert evaluate(ERM, state, [(X[:, None], Y[:, None])]) == expected


def test_the_backbone_gets_bytes_as_bytes():
    class Scaled(nn.Module):
        def __call__(self, x):
            assert x.dtype == np.uint8
            return x / 255

    pixels = np.random.default_rng(0).integers(256, size=(46, 3, 3, 1), dtype=np.uint8)
    own, plain = (idag_jax.erm(each, task=ERM.task) for each in (Scaled(), MLP(())))
    state = fit(own, flat_batches(x=pixels)).state
    assert_trees_close(state, fit(plain, flat_batches(x=pixels / 255)).state)
    scores = evaluate(own, state, [(pixels, Y)])
    assert scores == pytest.approx(evaluate(plain, state, [(pixels / 255, Y)]), rel=1e-4)


class MeanEmbedding(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = x["attention"][..., None]
        return (nn.Embed(8, 4)(x["ids"]) * attention).sum(1) / attention.sum(1)


def test_token_ids_stay_integers():
    ids = np.column_stack([Y + 1, DOMAIN % 2 * 7])
    x = {"ids": ids, "attention": ids > 0}
    algorithm = idag_jax.erm(MeanEmbedding(), task=TASK, optimizer=optax.adam(0.1))
    state = fit(algorithm, [(x, Y, DOMAIN)] * 30).state
    halves = [jax.tree.map(lambda leaf, rows=rows: leaf[rows], (x, Y)) for rows in np.s_[:31, 31:]]
    scores = evaluate(algorithm, state, halves)
    assert (scores["examples"], scores["accuracy"]) == (46, 1)
