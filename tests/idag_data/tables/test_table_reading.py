"""Dates, sheets, scale, data in memory and limits."""

import csv
import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

import idag_data
from idag_data import InputError
from idag_data.options import Options
from idag_data.pipeline.encoding import Encoding
from idag_data.sources import arrays
from idag_data.sources.checks import dataset_warnings, fingerprint
from idag_data.tables import reader
from idag_data.tables.variables import read_variables

DAYS = pd.to_datetime(["2024-01-02", "2023-12-31", "2024-02-29", "1999-05-06"])
FRAME = pd.DataFrame(
    {"site": [*"aabb"], "dose": [1.125, np.nan, 3, 4], "drug": [*"xyxy"], "y": [0, 1, 1, 0]}
)
NAMED = {"label": "y", "domain": "site"}


def rows(values, **options):
    frame = pd.DataFrame({"a": values, "y": np.arange(len(values)) % 2})
    return idag_data.load(frame, label="y", **options).domains["all"].x


@pytest.mark.parametrize("seed", range(10))
def test_features_do_not_depend_on_a_columns_offset_or_unit(seed):
    rng = np.random.default_rng(seed)
    for values in (rng.normal(size=40), rng.integers(2, size=40) * 1.0, rng.lognormal(size=40)):
        unit = 10 ** rng.uniform(-20, 20)
        moved = rows([str(v) for v in (values + rng.choice([-1, 1]) * 10.0**seed) * unit])
        expected = (values[30:] - values[:30].mean()) / values[:30].std()
        encoded = idag_data.fit_encoding([moved[:30]])(moved[30:])
        np.testing.assert_allclose(encoded[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("offset", [0, -0.3, 1e9])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("twin", [0.1 + 0.2, float(np.float32(0.3))])
def test_rounding_is_not_magnified_at_a_new_site(offset, unit, twin):
    x = rows((np.array([0.3, twin] * 5 + [0.4]) + offset) * unit)
    encoding = idag_data.fit_encoding([x[:10]])
    assert encoding(x[10:]).tolist() == [[0]]
    assert not encoding.columns[0].is_used or "taken as blank" in next(encoding.notices(x[10:]))


def test_discovery_leaves_out_rounding_and_counts_days(tmp_path):
    frame = FRAME[["y"]].assign(total=[0.3, 0.1 + 0.2] * 2, far=1e12 + np.arange(4) ** 2, day=DAYS)
    frame.to_csv(tmp_path / "a.csv", index=False)
    table = read_variables(tmp_path / "a.csv", Options(), 10)
    assert list(table.values) == ["y", "far", "day"]
    assert table.values.day.tolist() == [19724, 19722, 19782, 10717]
    assert "Left out 'total': it is constant." in table.notices


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d. %m. %Y", "%m-%d-%y"),
        *("%d %B %Y", "%b %d, %Y", "%d-%b-%y", "%d%b%Y", "%A, %B %d, %Y", "%Y年%m月%d日"),
        *("%Y-%m-%dT00:00:00Z", "%Y-%m-%d 00:00:00+02:00", "%d/%m/%Y 12:00 AM", "%dth %b %Y"),
        *("%a %b %d 00:00:00 %Y", "%a, %d %b %Y 00:00:00 GMT"),
    ],
)
def test_dates_in_any_usual_spelling(spelling):
    column = rows([*(day.strftime(spelling) for day in DAYS), "n/a"]).frame.a
    assert column.tolist() == [*DAYS, pd.NaT]


def test_day_and_month_are_never_guessed():
    with pytest.raises(InputError, match=r"line 2: '01/02/2024'.*ambiguous: pass --date-order"):
        rows(["03/03/2024", "01/02/2024"])
    with pytest.raises(InputError, match=r"line 2: '01/13/2024'.*other way round"):
        rows(["13/01/2024", "01/13/2024"])
    with pytest.raises(InputError, match=r"line 3: '2024-02-30'.*not a date"):
        rows(["2024-01-01", "2024-01-02", "2024-02-30"])
    with pytest.raises(InputError, match=r"line 2: '32/01/24'.*not a date"):
        rows(["13/01/24", "32/01/24"])
    for order, day in {"day": "2003-02-01", "month": "2003-01-02", "year": "2001-02-03"}.items():
        read = rows(["01/02/03", "2024-01-02"], date_order=f"{order}-first").frame.a
        assert read.tolist() == [pd.Timestamp(day), DAYS[0]]


def test_a_date_gives_a_trend_and_the_cycles_that_vary():
    x = rows(pd.date_range("2024-01-01", periods=28))
    fitted = idag_data.fit_encoding([x])
    encoding = Encoding.from_json(json.loads(json.dumps(dataclasses.asdict(fitted))))
    assert encoding.features == ["a", "a:year sin", "a:year cos", "a:week sin", "a:week cos"]
    encoded = encoding(x)
    np.testing.assert_allclose(encoded[:, 0], (np.arange(28) - 13.5) / np.arange(28).std())
    np.testing.assert_allclose(encoded[7:, 3:], encoded[:-7, 3:], atol=1e-6)
    np.testing.assert_allclose(np.hypot(*encoded[:, 3:].T), 1, atol=1e-6)
    assert not encoding(rows([None, DAYS[0]]))[0].any()


def test_spreadsheet_errors_and_full_width_digits():
    read = rows(["#DIV/0!", "#VALUE!", "#NAME?", "#REF!", "１２．５", "－３"]).frame.a
    np.testing.assert_array_equal(read, [*[np.nan] * 4, 12.5, -3])
    assert rows(["red", "#NUM!"]).frame.a.tolist() == ["red", ""]
    assert len(idag_data.load(FRAME.assign(y=["p", "#N/A", "q", "#REF!"]), **NAMED).classes) == 2


def test_cells_held_as_numbers_have_no_decimal_mark():
    np.testing.assert_array_equal(rows([1.125, "NA", "2,5"]).frame.a, [1.125, np.nan, 2.5])


def test_na_among_categories_is_pointed_out():
    dataset = idag_data.load(FRAME.assign(drug=["EU", "NA"] * 2), **NAMED, categorical="drug")
    assert "NA was taken as blank in 2 cells of 'drug'" in dataset_warnings(dataset)[0]


def test_the_sheet_with_the_named_columns_is_read(tmp_path):
    path, other = tmp_path / "a.xlsx", FRAME.assign(dose=7)
    with pd.ExcelWriter(path) as book:
        pd.DataFrame().to_excel(book, sheet_name="Empty")
        pd.DataFrame({"column": list(FRAME), "meaning": "?"}).to_excel(book, sheet_name="Key")
        FRAME.to_excel(book, sheet_name="Trial", index=False)
        other.to_excel(book, sheet_name="Follow-up", index=False)
    for options in (NAMED, {"label": "y"}):
        dataset = idag_data.load(path, **options)
        assert fingerprint(dataset) == fingerprint(idag_data.load(FRAME, **options))
        assert dataset.notices == ("Read the sheet 'Trial'. For Follow-up, pass --sheet.",)
    for sheet in ("follow-up", 4):
        chosen = idag_data.load(path, **NAMED, sheet=sheet)
        assert fingerprint(chosen) == fingerprint(idag_data.load(other, **NAMED))
    with pytest.raises(InputError, match="Did you mean Trial"):
        idag_data.load(path, **NAMED, sheet="trail")


def test_data_in_memory_loads_as_its_file_does(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    expected, before = fingerprint(idag_data.load(tmp_path / "a.csv", **NAMED)), FRAME.copy()
    for data in (
        FRAME,
        FRAME.set_index("site"),
        FRAME.set_axis([5, 5, 1, 1]),
        FRAME.convert_dtypes().astype({"drug": "category"}),
        FRAME.to_dict("list"),
    ):
        assert fingerprint(idag_data.load(data, **NAMED)) == expected
    parts = {"x": FRAME[["dose", "drug"]], "y": FRAME.y, "domain": FRAME.site}
    assert fingerprint(idag_data.load(parts)) == expected
    idag_data.load(FRAME, **NAMED, missing="dose=3")
    pd.testing.assert_frame_equal(FRAME, before)

    for shape in ((4, 3), (4, 8, 8)):
        given = {
            "x": np.random.default_rng(0).random(shape),
            "y": [0, 1, 1, 0],
            "domain": [*"aabb"],
        }
        np.savez(tmp_path / "a.npz", **given)
        assert fingerprint(idag_data.load(given)) == fingerprint(idag_data.load(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((3, 2)), "a pandas data frame, or arrays as"),
        ({"x": [[1], [2]]}, "no y in the arrays"),
        ({"x": [[1], [2, 3]], "y": [0, 1]}, "rows of one length"),
        ({"x": [[1], [2]], "y": [0]}, "one value for each"),
        (FRAME, "Name the column to predict"),
        (FRAME[:0], "no rows"),
    ],
)
def test_mistakes_in_memory_are_named(data, message):
    with pytest.raises(InputError, match=message):
        idag_data.load(data)


def test_a_long_line_is_not_taken_for_a_long_cell(tmp_path):
    limit, names = csv.field_size_limit(), [f"gene{i}" for i in range(30_004)]
    (tmp_path / "a.csv").write_text(",".join(names) + "\n" + ",".join(["0.125"] * len(names)))
    assert list(reader.read_table(tmp_path / "a.csv")) == names
    assert csv.field_size_limit() == limit


def test_exceeded_limits_are_reported_as_such(tmp_path, monkeypatch):
    def refused(name, message, **options):
        with pytest.raises(InputError, match=message):
            idag_data.load(tmp_path / name, **options)

    (tmp_path / "a.csv").write_text(f"y,note\n0,a\n1,{'b' * 1_000_001}\n")
    refused("a.csv", "line 3: the cell in column 'note' has 1,000,001 characters", label="y")
    (tmp_path / "a.csv").write_text('y,note\n0,a\n1,"b\n0,c\n')
    refused("a.csv", "line 3: the quote in column 2 is never closed", label="y")
    (tmp_path / "a.csv").write_text("y" + ",a" * 100_000 + "\n")
    refused("a.csv", "100,001 columns, and the limit is 100,000", label="y")

    monkeypatch.setattr(arrays, "MAX_NPZ_BYTES", 2**13)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((2, 2**10)), y=[0, 1])
    refused("a.npz", "a.npz unpacks to")
    monkeypatch.setattr(reader, "MAX_WORKBOOK_BYTES", 2**13)
    FRAME.to_excel(tmp_path / "a.xlsx")
    refused("a.xlsx", "a.xlsx unpacks to", label="y")
