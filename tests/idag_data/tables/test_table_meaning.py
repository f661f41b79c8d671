"""Labels, cells, identifiers and splits mean what their writer meant, or the cause is named."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

import idag_data
from idag_data import InputError
from idag_data.options import Options
from idag_data.pipeline.encoding import Encoding
from idag_data.tables.encoding import RARE
from idag_data.tables.formats import KnownColumns
from idag_data.tables.source import known_columns
from idag_data.tables.variables import read_variables

ROWS = 120


def table(**columns):
    """Repeats each column's values to one length. The label `y` is noise unless it is given."""
    rng = np.random.default_rng(0)
    base = {"noise": rng.normal(size=ROWS), "y": rng.integers(2, size=ROWS)}
    filled = {name: (list(own) * ROWS)[:ROWS] for name, own in columns.items()}
    return pd.DataFrame(base | filled)


def load(frame, **options):
    return idag_data.load(frame, label="y", **options)


def rows(frame, **options):
    return load(frame, **options).domains["all"].x


def stored(x):
    return Encoding.from_json(
        json.loads(json.dumps(dataclasses.asdict(idag_data.fit_encoding([x]))))
    )


def read_new_values(encoding, values):
    """Reads new values of the column `a`, as a trained model does."""
    new = pd.DataFrame({"noise": 0.0, "a": values})
    return known_columns(new, "new", KnownColumns(encoding.columns), Options())


@pytest.mark.parametrize("blank", ["NA", "?", "n/a", "NULL", "-"])
def test_unknown_labels_are_left_out_and_counted(blank):
    frame = table(y=["ill", "well", blank])
    arrays = {"x": frame[["noise"]].to_numpy(), "y": frame.y.to_numpy(str)}
    for dataset in (load(frame), load(frame, positive="ill"), idag_data.load(arrays)):
        assert np.bincount(dataset.domains["all"].y).tolist() == [40, 40]
        assert "Left out 40 of 120 rows, which have no label." in dataset.notices
    assert blank in load(frame, keep="y").classes


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([-1, 0, 1, 2], "0 1 2"),
        ([-1, 1], "-1 1"),
        ([-1, 0, 1], "-1 0 1"),
        (["+", "-"], "+ -"),
        (["Na", "K"], "K Na"),
        (["AA", "Aa", "aa"], "AA Aa aa"),
        (["Yes", "Yes", "yes", "No", "No", "no"], "No Yes"),
        (["100", "100.0", "200"], "100 200"),
    ],
)
def test_classes(labels, classes):
    assert load(table(y=labels)).classes == tuple(classes.split())


def test_positive_picks_one_genotype_and_no_unknown():
    assert load(table(y=["AA", "Aa", "aa"]), positive="aa").domains["all"].y.sum() == 40
    assert len(load(table(y=["yes", "no", "Unknown"]), positive="yes").domains["all"]) == 80


@pytest.mark.parametrize("stray", ["<0.5", "12 mg", "pending"])
def test_text_among_numeric_labels_is_refused(stray):
    frame = table(y=[*map(str, np.arange(ROWS - 1) / 4), stray])
    arrays = {"x": frame[["noise"]], "y": frame.y}
    for read in (
        lambda: load(frame),
        lambda: load(frame, positive=">3"),
        lambda: idag_data.load(arrays),
    ):
        with pytest.raises(InputError, match=f"'{stray}'.*--task classification"):
            read()
    assert load(frame, missing=f"y={stray}").classes == ()
    assert len(load(table(y=["0", "1", "2", "3+"])).classes) == 4


@pytest.mark.parametrize("tick", ["x", 1, 0, True, "2024-05-31"])
def test_a_tick_box_tells_ticked_from_blank(tick):
    encoding = stored(rows(table(a=[tick, None, None])))
    ticked, blank = encoding(read_new_values(encoding, [tick, None]))
    assert np.abs(ticked - blank).max() >= 1


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (["Bb", "BB", "bb"], 3),
        (["A/A", "A/a", "a/a"], 3),
        (["mM", "mm", "kg"], 3),
        (["250", "250.0", "250.01", "V45"], 4),
        (["Male", "male", "MALE", "Female"], 2),
        (["M", "m", "F", "f"], 2),
        (["1", "1.0", "2", "2.0"], 2),
    ],
)
def test_spellings_are_merged_unless_they_are_codes(values, count):
    encoding = stored(rows(table(a=values), categorical="a"))
    alone = [encoding(read_new_values(encoding, [value]))[0] for value in values]
    assert len(encoding.features) - 1 == len(np.unique(alone, axis=0)) == count


def test_a_code_spelled_differently_at_each_site_is_one_category():
    frame = table(a=["NY", "ny", "CA", "ca"], site="pq")
    assert {*load(frame, domain="site").domains["p"].x.frame.a} == {"ny", "ca"}


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("last", [6, 100])
def test_two_stray_quotes_are_named(tmp_path, separator, last):
    notes = ["bolt"] * ROWS
    notes[5], notes[last] = '"big nut', 'nail 2"'
    lines = [f"{n / 8}{separator}{note}{separator}{n % 2}" for n, note in enumerate(notes)]
    (tmp_path / "a.csv").write_text("\n".join([separator.join("xay"), *lines]))
    with pytest.raises(InputError, match=f"line 7: the quote .* only in line {last + 2}"):
        load(tmp_path / "a.csv")


def test_a_quoted_cell_may_have_several_lines(tmp_path):
    table(a=["one line", "two, or\nthree, four, five\nlines"]).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert len(rows(tmp_path / "a.csv")) == ROWS


@pytest.mark.parametrize(
    "years", [[1938, 1961, 1999, 2004], [2019, 2025, 2031], [*range(1931, 2021)], [1950, 1951]]
)
def test_two_digit_years_keep_their_order_and_their_century(years):
    written = [f"13/05/{year % 100:02}" for year in years]
    encoding = stored(x := rows(table(a=written)))
    assert x.frame.a.dt.year.tolist()[: len(years)] == years
    assert read_new_values(encoding, written[:1]).frame.a.dt.year.tolist() == years[:1]


def test_two_digit_years_of_a_whole_century_are_refused():
    with pytest.raises(InputError, match="four digits"):
        rows(table(a=[f"13/05/{year:02}" for year in range(100)]))


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        (pd.to_timedelta([90, -3600, 200_000.5], "s"), [90, -3600, 200_000.5]),
        (["0 days 00:01:30", "-1 days +23:00:00", "2 days"], [90, -3600, 172_800]),
        (["1:30", "26:00:00", "1 day, 2:00:00"], [5400, 93_600, 93_600]),
        (["59:30", "1:02:03", "n/a"], [3570, 3723, np.nan]),
        (["1h 30m", "PT45M", "2 weeks"], [5400, 2700, 1_209_600]),
    ],
)
def test_durations_are_seconds(values, seconds):
    encoding = stored(x := rows(table(a=values)))
    np.testing.assert_array_equal(x.frame.a[:3], seconds)
    assert read_new_values(encoding, values[:1]).frame.a.tolist() == seconds[:1]
    with pytest.raises(InputError, match="not a duration"):
        read_new_values(encoding, [12])


def test_declared_categories_stay_categories():
    frame = table(a=[10, 20, 30], y=[0.5, 1.5, 2.5, 3.5]).astype({"a": "category", "y": "category"})
    assert stored(rows(frame)).features == ["noise", "a=10", "a=20", "a=30"]
    assert len(load(frame).classes) == 4


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Unnamed: 0", range(ROWS)),
        ("n", np.random.default_rng(0).permutation(ROWS)),
        ("n", [*range(1, 61), *range(1, 61)]),
        ("PatientID", np.arange(40) ** 3),
        ("record_no", np.arange(ROWS) ** 3),
        ("who", [f"Person {chr(65 + n % 26)}{chr(65 + n // 26)}" for n in range(110)]),
    ],
)
def test_identifiers_are_left_out_unless_kept(name, values):
    frame = table(site="p" * 60 + "q" * 60, **{name: values})
    dataset = load(frame, domain="site")
    assert list(dataset.domains["p"].x.frame) == ["noise"]
    assert f"--keep '{name}'" in dataset.notices[0]
    assert name in load(frame, domain="site", keep=name).domains["p"].x.frame


def test_an_arrays_row_numbers_are_not_used():
    arrays = {"x": table(n=range(ROWS))[["n", "noise"]].to_numpy(), "y": table().y}
    for keep, used in (((), [False, True]), ("x0", [True, True])):
        encoding = stored(idag_data.load(arrays, keep=keep).domains["all"].x)
        assert [column.is_used for column in encoding.columns] == used


def test_quantities_are_not_taken_for_identifiers():
    frame = table(year=range(1900, 2020), paid=np.arange(ROWS) ** 3, store_id=range(5))
    assert list(rows(frame).frame) == ["noise", "year", "paid", "store_id"]


def test_discovery_leaves_out_identifiers_and_keeps_tick_boxes(tmp_path):
    table(id=range(ROWS), a=["x", "", ""]).to_csv(tmp_path / "a.csv", index=False)
    values = read_variables(tmp_path / "a.csv", Options(), 10).values
    assert (list(values), values.a.sum()) == (["noise", "y", "a"], 40)


def test_label_leakage_is_reported():
    frame = table()
    frame = frame.assign(
        code=np.where(frame.y, "D", "A"),
        dose=np.where(frame.y, frame.noise, np.nan),
        hint=frame.y + frame.noise,
    )
    assert [notice.split("'")[1] for notice in load(frame).notices] == ["code", "dose"]
    frame = table(y=np.arange(ROWS) / 7, cents=np.arange(ROWS) / 0.07)
    assert "'cents' gives the label away" in load(frame).notices[-1]


@pytest.mark.parametrize("name", ["split", "Subset"])
def test_a_split_column_is_honoured(name):
    frame = table(**{name: ["train", "Train", "train", "val", "test", "test"]})
    for dataset in (load(frame), idag_data.load({"x": frame.drop(columns="y"), "y": frame.y})):
        parts = idag_data.split(dataset)
        assert [len(each["all"]) for each in (parts.train, parts.validation, parts.test)] == [
            60,
            20,
            40,
        ]
        assert list(parts.train["all"].x.frame) == ["noise"]
    assert name in rows(frame, keep=name).frame


def test_columns_that_only_resemble_a_split_are_features():
    frame = table(split=np.linspace(50, 60, ROWS), travel=["train", "train", "bus"])
    assert list(rows(frame).frame) == ["noise", "split", "travel"]
    with pytest.raises(InputError, match=r"is not train, val or test.*--keep"):
        load(table(split=[0, 1]))


def test_rare_categories_are_pooled():
    values = ["north"] * 600 + ["south"] * 200 + [f"farm {n // 2}" for n in range(2400)]
    encoding = stored(rows(pd.DataFrame({"noise": 0.0, "a": values, "y": [0, 1] * 1600})))
    assert encoding.columns[1].shares == {"north": 3 / 16, "south": 1 / 16, RARE: 3 / 4}
    rare, unseen, blank = encoding(read_new_values(encoding, ["farm 3", "new", ""]))
    assert (rare[-1], unseen[-1], blank[-1]) == (0.25, 0.25, 0)


def test_each_of_many_small_domains_gives_every_row_once_an_epoch():
    domains = {str(n): idag_data.Examples(np.zeros((5, 1)), np.arange(5)) for n in range(300)}
    batches = idag_data.training_batches(domains, 5)
    first, second, *_ = (batch["y"] for batch, _ in zip(batches(0), range(2), strict=False))
    assert (np.sort([first, second], axis=1) == np.arange(5)[:, None]).all()
    assert len(np.unique(np.vstack([first, second]), axis=1).T) > 280
    np.testing.assert_array_equal(next(iter(batches(1)))["y"], second)


def test_ten_thousand_domains_load():
    frame = pd.DataFrame({"a": 0.5, "y": [0, 1] * 10_000, "site": np.arange(20_000) % 10_000})
    domains = load(frame, domain="site").domains
    assert (len(domains), domains["9999"].x.frame.index.tolist()) == (10_000, [10_000, 20_000])
