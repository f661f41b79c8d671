import subprocess
import sys
import threading
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import idag_data
from idag_data import Examples, InputError, tf_dataset, training_batches, zip_domains
from idag_data.pipeline import images
from idag_data.pipeline.nested import NestedRows, leaves
from idag_data.pipeline.order import Order
from idag_data.pipeline.runtime import tensorflow
from tests.support import assert_trees_equal, write_pictures


def first(dataset, count):
    return list(dataset.take(count).as_numpy_iterator())


def assert_static_shapes(dataset):
    for spec, array in zip(*map(leaves, (dataset.element_spec, *first(dataset, 1))), strict=True):
        assert (spec.shape.as_list(), spec.dtype) == (list(array.shape), array.dtype)


def pixels(size):
    x = np.arange(size * 4, dtype=np.uint8).reshape(size, 2, 2, 1)
    masks = {"dark": np.arange(size) % 3 > 0}
    return Examples(x, np.arange(size, dtype=np.int32), {"dark": x // 2}, view_masks=masks)


def tokens(size):
    ids = 2**25 + np.arange(size * 3).reshape(size, 3)
    tree = {"ids": ids, "masks": (ids % 2 == 0, ids.astype(np.uint8))}
    return Examples(NestedRows(tree), np.arange(size), {"same": NestedRows(tree)})


@pytest.fixture
def pictures(tmp_path):
    write_pictures(tmp_path)
    return idag_data.load(tmp_path, image_size=16).domains


@pytest.mark.parametrize("make", [pixels, tokens])
def test_arrays_give_the_same_batches_through_tf_data_and_numpy(make):
    domains = {"a": make(20), "b": replace(make(3), views={})}
    options = {"seed": 4, "views": True, "share": (1, 2)}
    dataset = tf_dataset(domains, 6, start_step=10**9, **options)
    assert isinstance(dataset, tensorflow().data.Dataset)
    expected = list(islice(training_batches(domains, 6, **options)(10**9), 60))
    assert_trees_equal(first(dataset, 60), expected)
    assert_static_shapes(dataset)


def test_nested_inputs_keep_their_structure_and_types():
    domains = {"a": tokens(5), "b": replace(tokens(2), views={})}
    (whole,) = idag_data.full_pass(domains, views=True)
    (evaluated,) = idag_data.evaluation_batches(domains["a"])
    for batch in (next(training_batches(domains, 4, views=True)(0)), whole, evaluated):
        assert [leaf.dtype for leaf in leaves(batch["x"])] == [np.int64, bool, np.uint8]
        real = batch.get("mask", np.ones_like(batch["y"], bool))
        np.testing.assert_array_equal(batch["x"]["ids"][real][:, 0], 2**25 + 3 * batch["y"][real])
    np.testing.assert_array_equal(whole["views"]["ids"][:, 0, 0], whole["x"]["ids"][:, 0])
    assert whole["view_mask"].sum((0, 2)).tolist() == [5, 0]

    bare, listed = (Examples(NestedRows(x), np.arange(3)) for x in (np.arange(3), [np.arange(3)]))
    (batch,) = first(tf_dataset({"a": bare}, 3), 1)
    np.testing.assert_array_equal(batch["x"], batch["y"], strict=True)
    assert_trees_equal(first(tf_dataset({"a": listed}, 3), 1)[0]["x"], (batch["y"],))


def test_a_table_is_refused_until_it_is_encoded():
    domains = idag_data.load({"x": np.eye(4), "y": [0, 1, 0, 1]}).domains
    with pytest.raises(InputError, match="must be encoded"):
        tf_dataset(domains, 2)


@pytest.mark.parametrize(
    ("domains", "options", "message"),
    [
        ({}, {}, "under its name"),
        ({"a": pixels(2), "b": pixels(0)}, {}, "no examples to train on in b"),
        ({"a": pixels(2)}, {"batch_size": 0}, "at least 1"),
        ({"a": pixels(2)}, {"share": (0, 3)}, "no part 0 of 3"),
        ({"a": pixels(2)}, {"start_step": -1}, "not be negative"),
    ],
)
def test_mistakes_are_explained(domains, options, message):
    with pytest.raises(InputError, match=message):
        tf_dataset(domains, **{"batch_size": 4} | options)


@pytest.mark.parametrize("as_bytes", [False, True])
def test_images_start_at_any_step_and_split_by_process(pictures, as_bytes):
    pictures["photo"] = replace(pictures["photo"], views={"other": pictures["sketch"].x})
    options = {"seed": 2, "views": True, "as_bytes": as_bytes}
    dataset = tf_dataset(pictures, 4, **options)
    expected = first(dataset, 6)[5]
    halves = [tf_dataset(pictures, 4, start_step=5, share=(i, 2), **options) for i in (0, 1)]
    halves = [first(half, 1)[0] for half in halves]
    assert_trees_equal({k: np.concatenate([h[k] for h in halves]) for k in expected}, expected)
    assert_trees_equal(next(training_batches(pictures, 4, **options)(5)), expected)
    assert_static_shapes(dataset)


@pytest.mark.parametrize("seed", [3, -1, 2**40])
def test_large_and_small_domains_of_images_have_the_order_of_arrays(pictures, seed):
    sizes = (5, 70_000)
    files = [pictures["photo"].x[np.zeros(size, int)] for size in sizes]
    domains = {str(len(x)): Examples(x, np.arange(len(x))) for x in files}
    batches = first(tf_dataset(domains, 4, seed=seed, start_step=35 * 10**7 - 1), 2)
    expected = Order(sizes, 4, seed, slice(None)).rows(35 * 10**7 - 1, 2)
    np.testing.assert_array_equal([batch["y"] for batch in batches], expected)


def test_the_dataset_names_an_image_that_has_become_unreadable(pictures, tmp_path):
    (tmp_path / "photo/cat/0.png").write_text("not a picture")
    with pytest.raises(tensorflow().errors.InvalidArgumentError, match=r"cat/0\.png: not an image"):
        first(tf_dataset(pictures, 12), 1)


@pytest.mark.slow
def test_arrays_need_no_tensorflow_and_open_datasets_end_quietly(pictures, tmp_path):
    program = """
import sys, numpy as np, idag_data
arrays = {"a": idag_data.Examples(np.zeros((8, 5000)), np.arange(8))}
next(idag_data.training_batches(arrays, 4)(0))
assert "tensorflow" not in sys.modules
images = idag_data.load(sys.argv[1]).domains
iterators = [iter(idag_data.tf_dataset(domains, 200)) for domains in (arrays, images)]
for iterator in iterators:
    next(iterator)
"""
    command = [sys.executable, "-c", program, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert (ended.returncode, ended.stderr) == (0, "")


def counted(size):
    numbers = np.arange(size)
    x = {"ids": np.stack([numbers, -numbers], 1).astype(np.int32), "odd": numbers % 2 == 1}
    return tensorflow().data.Dataset.from_tensor_slices({"x": x, "y": numbers})


def test_zipped_domains_repeat_in_whole_shuffled_epochs():
    pairs = counted(4).map(lambda each: (each["x"], each["y"])).filter(lambda x, y: y >= 0)
    dataset = zip_domains({"a": counted(20), "b": pairs, "c": counted(20)}, batch_size=6)
    batches = first(dataset, 10)
    y = np.concatenate([batch["y"] for batch in batches])
    np.testing.assert_array_equal(np.concatenate([b["x"]["ids"][..., 0] for b in batches]), y)
    for column, size in enumerate((20, 4, 20)):
        assert (np.sort(y[:, column].reshape(-1, size)) == np.arange(size)).all()
    assert len({tuple(epoch) for epoch in y[:, ::2].T.reshape(-1, 20)}) == 6
    assert_static_shapes(dataset)


def test_zipped_domains_are_seeded_resume_and_split_by_process():
    def zipped(**options):
        return zip_domains([counted(20), counted(7).repeat()], 4, shuffle_buffer=16, **options)

    dataset = zipped()
    batches = first(dataset, 9)
    assert_trees_equal(first(dataset, 9), batches)
    assert_trees_equal(first(zipped(start_step=7), 2), batches[7:])
    np.testing.assert_array_equal(first(zipped(share=(1, 2)), 1)[0]["y"], batches[0]["y"][2:])
    assert not np.array_equal(first(zipped(seed=1), 1)[0]["y"], batches[0]["y"])


def test_a_domain_that_turns_out_empty_ends_the_batches():
    assert first(zip_domains([counted(4), counted(4).filter(lambda e: e["y"] < 0)], 2), 1) == []


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        (lambda: [], "one for each domain"),
        (lambda: counted(3), "one for each domain"),
        (lambda: [counted(3), [1, 2]], "Domain 1 is a list"),
        (lambda: {"a": counted(0)}, "no examples to train on in domain a"),
        (lambda: [counted(3).batch(2)], "unbatch"),
        (lambda: [counted(3).map(lambda e: {"image": e["x"]})], "dicts with 'x' and 'y'"),
        (lambda: [counted(3), counted(3).map(lambda e: e | {"y": 0.5})], "same keys, shapes"),
        (lambda: [counted(3), counted(3).map(lambda e: e | {"x": e["y"]})], "same keys, shapes"),
    ],
)
def test_datasets_that_cannot_be_zipped_are_explained(datasets, message):
    with pytest.raises(InputError, match=message):
        zip_domains(datasets(), 2)


def test_images_are_decoded_in_parallel(pictures, monkeypatch):
    together, real = threading.Barrier(2), images._picture
    met = []

    def picture(*arguments):
        if not met:
            met.append(together.wait(timeout=60))
        return real(*arguments)

    monkeypatch.setattr(images, "_picture", picture)
    next(training_batches(pictures, 4)(0))
    assert sorted(met) == [0, 1]
