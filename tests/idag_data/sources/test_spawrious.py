import itertools
import shutil
from collections import Counter

import pytest

import idag_data
from idag_data.sources import spawrious
from tests.stand_ins import write_picture

PLACES = ("beach", "desert", "dirt", "jungle", "mountain", "snow")
BREEDS = ("bulldog", "corgi", "dachshund", "labrador")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(spawrious, "_IMAGES_OF_A_BREED", 8)
    for *folders, index in itertools.product("01", PLACES, BREEDS, range(8)):
        name = f"{'-'.join(folders)}-{index}.png"
        write_picture(tmp_path.joinpath("spawrious224", *folders, name), 0)
    return tmp_path


def places(examples, dataset, breed):
    paths = [p for p, y in zip(examples.x.paths, examples.y) if dataset.classes[y] == breed]  # noqa: B905
    return Counter("/".join(str(path).split("/")[-4:-2]) for path in paths)


def test_one_to_one_has_a_shared_place_and_tests_by_default(root):
    dataset = idag_data.load("spawrious-o2o-easy", data_dir=root)
    assert {name: places(e, dataset, "corgi") for name, e in dataset.domains.items()} == {
        "SC_group_1": {"0/snow": 7, "0/beach": 1},
        "SC_group_2": {"1/snow": 6, "1/beach": 2},
        "Test": {"0/jungle": 8, "1/jungle": 8},
    }
    split = idag_data.split(dataset)
    assert (list(split.test), list(split.validation)) == (["Test"], ["SC_group_1", "SC_group_2"])


def test_many_to_many_swaps_places_within_pairs_of_breeds(root):
    dataset = idag_data.load("spawrious-m2m-hard", data_dir=root)
    assert {name: places(e, dataset, "dachshund") for name, e in dataset.domains.items()} == {
        "SC_group_1": {"0/jungle": 8},
        "SC_group_2": {"0/dirt": 8},
        "Test": {"0/beach": 8, "0/snow": 8},
    }
    shutil.rmtree(root / "spawrious224/0/snow")
    with pytest.raises(idag_data.InputError, match=r"needs the folder .*0/snow"):
        idag_data.load("spawrious-m2m-hard", data_dir=root)
