"""Listings of images and the sets that come with a split, all on made-up stand-ins."""

from pathlib import Path

import numpy as np
import pytest

import idag_data
from idag_data import InputError
from idag_data.pipeline.splits import selection_domains
from idag_data.sources.checks import fingerprint
from idag_data.tables.source import is_table
from tests import stand_ins


@pytest.fixture
def table(tmp_path):
    return stand_ins.write_listing(tmp_path)


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(frame, sep=",", index=False, **options):
        frame.to_csv(tmp_path / "listing.csv", sep=sep, index=index)
        return idag_data.load(tmp_path / "listing.csv", label="kind", domain="site", **options)

    return saved_and_loaded


def marks(part):
    """By domain, what its files' names say that they are for."""
    return {
        n: {Path(p).name.split("-")[0].split("_")[0] for p in e.x.paths} for n, e in part.items()
    }


def sizes(part):
    return {name: len(examples) for name, examples in part.items()}


def test_a_given_split_is_kept_whatever_the_seed_and_share(table, load):
    split = idag_data.split(load(table), seed=3, validation_share=0.5)
    for name, part in {"train": split.train, "val": split.validation, "test": split.test}.items():
        assert marks(part) == {"a": {name}, "b": {name}}
    assert sizes(split.train) == {"a": 6, "b": 6}


def test_training_rows_are_held_out_if_the_split_has_no_validation(table, load):
    split = idag_data.split(load(table[table.split != "val"]))
    assert marks(split.train) == marks(split.validation) == {"a": {"train"}, "b": {"train"}}
    assert sizes(split.train) == {"a": 5, "b": 5}


def test_test_rows_never_train_whichever_domains_are_chosen(table, load):
    held, one = (
        idag_data.split(load(table), **roles)
        for roles in ({"test_domain": "b"}, {"train_domains": ["a"]})
    )
    for split in (held, one):
        assert (marks(split.train), marks(split.validation)) == ({"a": {"train"}}, {"a": {"val"}})
    assert (sizes(held.test), sizes(one.test)) == ({"b": 10}, {"a": 2, "b": 2})


def test_spellings_give_the_same_data(table, load, tmp_path, monkeypatch):
    words = {"train": " Training", "val": "DEV", "test": "Test set"}
    expected = fingerprint(load(table))
    monkeypatch.chdir(tmp_path)
    for same in (
        load(table.rename(columns=str.upper), sep=";", index=True),
        load(table.assign(split=table.split.map(words)).rename(columns={"split": "use"})),
        load(table.assign(split=table.split.map({"train": 0, "val": 1, "test": 2}))),
        load(table.assign(file=[str(tmp_path / name) for name in table.file])),
        load(table.assign(file=table.file.str.replace("/", "\\"))),
        load(table.assign(age=3, source="elsewhere.jpg"), image_column="auto"),
        load(table.assign(age=3), ignore="age"),
        idag_data.load(table, label="kind", domain="site"),
    ):
        assert fingerprint(same) == expected
    assert fingerprint(load(table.replace({"split": {"val": "test"}}))) != expected
    assert load(table, ignore="split").domains["a"].parts is None


def test_a_table_that_merely_names_files_stays_a_table(table, load):
    with_age = table.assign(age=np.arange(len(table)) % 7)
    assert list(load(with_age).domains["a"].x.frame) == ["age"]
    kept = load(with_age, keep=["file", "split"])
    assert list(kept.domains["a"].x.frame) == ["file", "split", "age"]
    assert "--set image_column='file'" in load(with_age).notices[0]
    assert load(with_age.assign(file="elsewhere.png")).notices == ()
    assert is_table(load(table, categorical="file"))
    assert not is_table(load(with_age, image_column="FILE"))


def test_skipped_rows_keep_parts_and_targets_aligned(table, load, tmp_path):
    (tmp_path / table.file[0]).unlink()
    table.loc[1, "file"] = ""
    dataset = load(table.assign(kind=np.arange(20) + 0.5), skip_unreadable=True)
    assert dataset.domains["a"].y[:3].tolist() == [2.5, 3.5, 4.5]
    assert marks(idag_data.split(dataset).test) == {"a": {"test"}, "b": {"test"}}


@pytest.mark.parametrize(
    ("rows", "column", "value", "message"),
    [
        (2, "split", "tset", "line 4: 'tset' in column 'split' is not train, val or test"),
        (2, "split", "", "line 4: the blank in column 'split'"),
        (slice(None), "split", "1", "'1' in column 'split' is not train"),
        (slice(None), "split", "test", "marks no example for training"),
        (2, "file", "absent.png", r"1 of 20 images cannot be read:\n.*absent.png: No such file"),
        (2, "file", "", "names no image in line 4"),
        (slice(None), "file", "absent.png", "None of the images in column 'file'"),
        (0, "file", "images/test-a-cat-4.png", "lines 2 and 6: .* is a test image in only one"),
        (slice(None), "mask", "images/test-a-cat-4.png", "several columns of images: file, mask"),
        (slice(None), "partition", "train", "several splits: split, partition"),
    ],
)
def test_mistakes_in_a_listing_are_explained(table, load, rows, column, value, message):
    table.loc[rows, column] = value
    with pytest.raises(InputError, match=message):
        idag_data.split(load(table))


def test_wilds_sets_side_by_side_keep_their_official_splits(tmp_path):
    stand_ins.write_camelyon17(tmp_path)
    stand_ins.write_waterbirds(tmp_path)
    birds = idag_data.load("waterbirds", data_dir=str(tmp_path))
    assert birds.classes == ("landbird", "waterbird")
    assert marks(idag_data.split(birds).train) == {"land": {"train"}, "water": {"train"}}
    assert marks(idag_data.split(birds).test) == {"land": {"test"}, "water": {"test"}}

    patches = idag_data.load("camelyon17", data_dir=str(tmp_path))
    split = idag_data.split(patches)
    assert patches.classes == ("normal", "tumor")
    assert sizes(split.train) == {"hospital_0": 4, "hospital_3": 4, "hospital_4": 4}
    assert sizes(split.validation) == dict.fromkeys(split.train, 2) | {"hospital_1": 6}
    assert (selection_domains(split.validation), sizes(split.test)) == (
        ["hospital_1"],
        {"hospital_2": 6},
    )
    other = idag_data.split(patches, test_domain="hospital_1")
    assert list(other.train) == selection_domains(other.validation) == list(split.train)
    with pytest.raises(InputError, match="no example of hospital_2 for training"):
        idag_data.split(patches, test_domain="hospital_0", train_domains=["hospital_2"])


def test_both_layouts_of_terra_incognita_give_the_same_data(tmp_path):
    stand_ins.write_camera_traps(tmp_path)
    raw, prepared = (
        idag_data.load("terra-incognita", data_dir=str(tmp_path / name))
        for name in ("raw", "terra_incognita")
    )
    assert sizes(raw.domains) == dict.fromkeys(("L100", "L38", "L43", "L46"), 10)
    assert fingerprint(raw) == fingerprint(prepared)
    (tmp_path / "raw/eccv_18_annotation_files/train_annotations.json").write_text("{")
    with pytest.raises(InputError, match="cannot be read as camera-trap annotations"):
        idag_data.load("terra-incognita", data_dir=str(tmp_path / "raw"))


@pytest.mark.parametrize("name", ["terra-incognita", "camelyon17", "waterbirds"])
def test_an_absent_set_says_what_to_get(name, tmp_path):
    with pytest.raises(InputError, match=rf"{name} is not in .* Get .*--data-dir"):
        idag_data.load(name, data_dir=str(tmp_path))
