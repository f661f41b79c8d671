import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idag_data
from idag_data import Dataset, Examples, InputError, split


def numbered(**sizes):
    domains = {name: Examples(np.arange(n), np.arange(n) % 2) for name, n in sizes.items()}
    return Dataset(domains, ("even", "odd"))


@given(size=st.integers(2, 300), seed=st.integers(0, 1000), share=st.floats(0.01, 0.99))
def test_the_parts_are_disjoint_whole_and_stratified(size, seed, share):
    parts = split(numbered(a=size, b=5), test_domain="b", validation_share=share, seed=seed)
    train, held = parts.train["a"], parts.validation["a"]
    assert sorted([*train.x, *held.x]) == list(range(size))
    assert min(len(train), len(held)) >= 1
    assert abs(len(held) - share * size) <= 1
    assert abs(held.y.sum() - len(held) / 2) <= 1.5
    assert len(parts.test["b"]) == 5


def test_a_domains_split_depends_on_the_seed_and_not_on_the_others():
    def held(**options):
        return split(numbered(a=50, b=50, c=50), **options).validation["b"].x.tolist()

    assert held(test_domain="a") == held(test_domain="c") == held(train_domains=["b"])
    assert held(seed=1) != held(seed=2)


def test_nothing_is_held_out_of_one_example_or_with_a_share_of_0():
    parts = split(numbered(a=9, tiny=1))
    assert (len(parts.train["tiny"]), list(parts.validation)) == (1, ["a"])
    parts = split(numbered(a=9, b=4), validation_share=0)
    assert ([len(each) for each in parts.train.values()], parts.validation) == ([9, 4], {})


def test_no_twin_of_a_validation_digit_trains(mnist_dir):
    parts = split(idag_data.load("palette-mnist", data_dir=mnist_dir), test_domain="test")
    for part in (parts.train, parts.validation):
        np.testing.assert_array_equal(part["colored"].views["original"], part["original"].x)


def test_views_in_the_test_domains_style_are_dropped(mnist_dir):
    parts = split(idag_data.load("rotated-mnist", data_dir=mnist_dir), test_domain="30")
    assert [list(parts.train[name].views) for name in ("15", "45")] == [["0"], ["60"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_domain": "phto"}, "Did you mean photo"),
        ({"test_domain": "photo", "train_domains": ["Photo"]}, "both a training and the test"),
        ({"validation_share": 1}, "between 0 and 1"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        split(numbered(photo=9, tiny=1), **options)
