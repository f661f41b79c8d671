"""Split folders, linked folders, and folders whose names are nearly the same."""

import itertools

import numpy as np
import pytest
from PIL import Image

import idag_data
from idag_data import InputError
from idag_data.options import EarlierOptions
from idag_data.sources.loading import read_source


def fill(root, *levels):
    """Puts a picture of its own in each folder that the levels' names make."""
    rng = np.random.default_rng(list(repr(levels).encode()))
    for names in itertools.product(*map(str.split, levels)):
        (folder := root.joinpath("data", *names)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(folder / "0.png")
    return root / "data"


def paths(part):
    return [path for examples in part.values() for path in examples.x.paths]


@pytest.mark.parametrize(
    "parts", ["train val test", "Training Validation Testing", "seg_train seg_val seg_test"]
)
@pytest.mark.parametrize("level", range(3))
@pytest.mark.parametrize("sites", [["a b"], []])
def test_split_folders_at_any_level(tmp_path, parts, level, sites):
    levels = [*sites, "bus car"]
    levels.insert(level, parts)
    dataset = idag_data.load(fill(tmp_path, *levels))
    split = idag_data.split(dataset)
    assert dataset.classes == ("bus", "car")
    assert not sites or list(dataset.domains) == ["a", "b"]
    for name, own in zip(parts.split(), (split.train, split.validation, split.test), strict=True):
        assert [f"/{name}/" in path for path in paths(own)] == [True] * (4 if sites else 2)


def test_a_class_may_be_called_train_or_na(tmp_path):
    root = fill(tmp_path, "a b", "train test", "bus na train")
    fill(tmp_path, "c", "test", "train")
    dataset = idag_data.load(root)
    assert dataset.classes == ("bus", "na", "train")
    assert len(paths(idag_data.split(dataset).test)) == 7


@pytest.mark.parametrize("held", [("test", "bus car"), ("a", "test", "bus car")])
def test_a_lone_test_folder_does_not_train(tmp_path, held):
    fill(tmp_path, "a b", "bus car")
    dataset = idag_data.load(fill(tmp_path, *held))
    assert dataset.classes == ("bus", "car")
    assert ["/test/" in path for path in paths(idag_data.split(dataset).test)] == [True] * 2


def test_a_split_beside_other_folders_is_refused(tmp_path):
    with pytest.raises(InputError, match="test, train of a split beside extra"):
        idag_data.load(fill(tmp_path, "train test extra", "bus car"))


def test_sibling_folders_with_similar_names_stay_distinct(tmp_path):
    fill(tmp_path, "Site site", "Rose rose 250 250.0 dog")
    root = fill(tmp_path, "other", "rose Dog")
    dataset = idag_data.load(root)
    assert sorted(dataset.domains) == ["Site", "other", "site"]
    assert sorted(dataset.classes) == ["250", "250.0", "Rose", "dog", "rose"]
    assert [dataset.classes[y] for y in dataset.domains["other"].y] == ["dog", "rose"]
    assert idag_data.load(root, positive="Rose").domains["site"].y.sum() == 1
    assert len(read_source(root, EarlierOptions(earlier_edition=3)).classes) == 3


def test_links_are_followed_once_and_never_in_a_loop(tmp_path):
    root, elsewhere = fill(tmp_path, "a b", "bus car"), fill(tmp_path / "disk", "more")
    for link in ("a/bus/more", "a/bus/again"):
        (root / link).symlink_to(elsewhere)
    for link in (root / "a/car/up", root / "a/up", root / "up", elsewhere / "more/up"):
        link.symlink_to(root)
    dataset = idag_data.load(root)
    assert {name: each.y.tolist() for name, each in dataset.domains.items()} == {
        "a": [0, 0, 1],
        "b": [0, 1],
    }
    assert len(read_source(root, EarlierOptions(earlier_edition=3)).domains["a"]) == 2
    (root / "b/bus/unmounted").symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match=r"lead nowhere: .*unmounted"):
        idag_data.load(root)
