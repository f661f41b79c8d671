from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from idag_data import Examples, evaluation_batches, full_pass, training_batches
from idag_data.pipeline.order import Order, epoch_order
from idag_data.pipeline.runtime import tensorflow
from tests.support import assert_trees_equal


def numbered(size, **views):
    x = np.arange(size, dtype=np.float32)[:, None]
    return Examples(x, np.arange(size, dtype=np.int32), {k: x + add for k, add in views.items()})


DOMAINS = {"big": numbered(20, a=100, b=200), "small": numbered(3, a=100), "one": numbered(1)}


def test_each_domain_fills_its_column_with_whole_shuffled_epochs():
    batches = list(islice(training_batches(DOMAINS, 6)(0), 10))
    assert batches[0].keys() == {"x", "y"}
    assert batches[0]["x"].shape == (6, 3, 1)
    y = np.concatenate([batch["y"] for batch in batches])
    np.testing.assert_array_equal(y, np.concatenate([batch["x"][..., 0] for batch in batches]))
    for column, size in enumerate((20, 3, 1)):
        assert (np.sort(y[:, column].reshape(-1, size)) == np.arange(size)).all()
    assert len({tuple(epoch) for epoch in y[:, 0].reshape(-1, 20)}) == 3


def test_the_stream_starts_at_any_step():
    batches = training_batches(DOMAINS, 6, seed=3, views=True)
    assert_trees_equal(list(islice(batches(7), 3)), list(islice(batches(0), 7, 10)))
    assert_trees_equal(next(batches(10**9 + 1)), list(islice(batches(10**9), 2))[1])
    assert not np.array_equal(next(batches(0))["y"], next(training_batches(DOMAINS, 6)(0))["y"])


def test_views_stay_paired_and_missing_ones_are_masked():
    batch = next(training_batches(DOMAINS, 4, views=True)(0))
    assert batch["view_mask"].tolist() == [[[1, 1], [1, 0], [0, 0]]] * 4
    offsets = batch["views"][..., 0] - batch["x"]
    assert offsets.tolist() == [[[100, 200], [100, 0], [0, 0]]] * 4


def test_training_and_evaluation_scale_pixels_alike():
    pixels = Examples(np.arange(256, dtype=np.uint8)[:, None], np.arange(256))
    evaluated = np.concatenate([batch["x"] for batch in evaluation_batches(pixels, 100)])
    trained = next(training_batches({"only": pixels}, 256)(0))["x"][:, 0]
    np.testing.assert_allclose(evaluated, pixels.x / 255, rtol=1e-6)
    np.testing.assert_array_equal(np.sort(trained, axis=0), evaluated)


def test_a_full_pass_has_every_example_once():
    domains = {"big": numbered(600), "small": numbered(3)}
    batches = list(full_pass(domains, multiple_of=3))
    assert {batch["x"].shape for batch in batches} == {(255, 2, 1)}
    x, mask = (np.concatenate([batch[name] for batch in batches]) for name in ("x", "mask"))
    assert [x[mask[:, d], d, 0].tolist() for d in (0, 1)] == [list(range(600)), [0, 1, 2]]


def test_the_processes_shares_concatenate_to_the_whole_batch():
    whole = next(training_batches(DOMAINS, 6, views=True)(5))
    parts = [next(training_batches(DOMAINS, 6, views=True, share=(i, 3))(5)) for i in range(3)]
    assert_trees_equal({key: np.concatenate([p[key] for p in parts]) for key in whole}, whole)


@pytest.mark.parametrize("size", [1, 2, 7, 300, 65_536, 70_000, 300_000])
def test_the_order_equals_tensorflows_random_index_shuffle(size):
    pytest.importorskip("tensorflow")
    positions = 10**6 + np.arange(40)
    seeds = np.stack([np.full(40, 1234), np.ones(40, int), positions // size], axis=1)
    expected = tensorflow().random_index_shuffle(
        index=positions % size, seed=seeds, max_index=np.int64(size - 1), rounds=8
    )
    rows = Order((5, size), 10, 1234, slice(None)).rows(10**5, 4)
    np.testing.assert_array_equal(rows[..., 1].ravel(), expected)


@given(st.sampled_from([1, 3, 100, 65_537]), st.tuples(*[st.integers(0, 2**31)] * 3))
def test_an_epoch_has_every_row_once(size, key):
    np.testing.assert_array_equal(np.sort(epoch_order(size, key)), np.arange(size))
