import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import idag_data
from idag_data import InputError
from idag_data.sources.checks import dataset_warnings, fingerprint
from idag_data.tables import labels
from idag_data.tables.cells import Cells
from tests.support import write_hospitals

CLEAN = """site,dose,weight,colour,outcome
NA,1.5,1200,red,01
NA,,900,blue,1
None,-0.25,15000,,1
None,2.125,40,red,01
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def read(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return idag_data.load(tmp_path / name, **{"label": "outcome", "domain": "site"} | options)

    return read


def column(dataset, name):
    return pd.concat(each.x.frame[name] for each in dataset.domains.values()).tolist()


def test_the_clean_table(load):
    dataset = load(CLEAN)
    assert list(dataset.domains) == ["NA", "None"]
    assert sorted(dataset.classes) == ["01", "1"]
    np.testing.assert_array_equal(column(dataset, "dose"), [1.5, np.nan, -0.25, 2.125])
    assert column(dataset, "colour") == ["red", "blue", "", "red"]


@pytest.mark.parametrize(
    "text",
    [
        SEMICOLONS,
        SEMICOLONS.replace("15000", "15.000").replace("1200", "1.200"),
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("site", " Site").replace("outcome", "OUTCOME ").replace("red", "Red", 1),
        "Trial 7; outcome by site, 2024\n\n" + CLEAN,
        "Trial 7,,,,\nExported by,Ann,,,\n" + CLEAN,
        CLEAN.replace("15000", '"15,000"').replace("1200", "1 200").replace("-0.25", "−.25"),
        CLEAN.replace("NA,,", "NA,n/a,").replace("40,", "4E+1,").replace("blue,1", "blue,1.0"),
        CLEAN.replace("red", "red.", 1).replace("blue", "ｂｌｕｅ"),
        CLEAN + CLEAN.splitlines()[0],
        CLEAN.replace("-0.25", "(0.25)").replace("NA,,", "NA,#DIV/0!,").replace("900", "９００"),
        CLEAN.replace("-0.25", "0.25-"),
        f"```csv\n{CLEAN}```\n",
    ],
)
def test_variants_of_a_csv_give_the_same_data(load, text):
    assert fingerprint(load(text)) == fingerprint(load(CLEAN))


def test_parquet_and_xlsx(load, tmp_path):
    frame = pd.read_csv(
        io.StringIO(CLEAN), dtype={"outcome": str}, keep_default_na=False, na_values=""
    )
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    for name in ("a.parquet", "a.xlsx"):
        assert fingerprint(load((tmp_path / name).read_bytes(), name)) == fingerprint(load(CLEAN))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("900", "9OO"), {}, "line 3: '9OO' in column 'weight' is not a plain number"),
        (CLEAN.replace("00,", "00 kg,"), {}, "line 2: '1200 kg'"),
        (CLEAN.replace("1.5", "inf"), {}, "line 2: 'inf'"),
        (CLEAN.replace("1.5", "1e99"), {}, "too large"),
        ('site,a,outcome\nx,"1,234",0\nx,5,1\n', {}, "read two ways: pass --decimal"),
        ("site,a,outcome\nx,01/02/2024,0\nx,3 May 2024,1\n", {}, "is a date"),
        (CLEAN.replace("1.5", "1,5"), {}, "line 2: 6 cells under a header of 5"),
        (CLEAN + "Source: the registry\n", {}, "line 6: 1 cells"),
        (CLEAN.replace("weight", "Dose"), {}, "more than one column named 'dose'"),
        (CLEAN.replace("red", "röd").encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        ("\n", {}, "is empty"),
        (CLEAN.splitlines()[0], {}, "no rows"),
        (CLEAN, {"label": None}, "--label. Columns: site, dose"),
        (CLEAN, {"label": "outcom"}, "Did you mean outcome"),
        (CLEAN, {"ignore": "color"}, "Did you mean colour"),
        (CLEAN, {"missing": "dose"}, "COLUMN=VALUE"),
        (CLEAN, {"positive": "2"}, "Unknown label in --positive '2'"),
        (CLEAN, {"label": "colour", "task": "regression"}, "'red' in column 'colour'"),
        (CLEAN, {"name": "a.xlsx"}, "cannot be read as .xlsx"),
    ],
)
def test_errors_name_their_cause(load, text, options, message):
    with pytest.raises(InputError, match=message):
        load(text, **options)


def test_options_settle_what_is_ambiguous(load):
    text = 'site,a,b,c,outcome\nx,"1,234",0.0,7,0\nx,5,low,8,1\nx,5,3,8,1\n'
    dataset = load(text, decimal=",", missing=["b=LOW", "b=0"], categorical="c")
    np.testing.assert_array_equal(column(dataset, "a"), [1.234, 5, 5])
    np.testing.assert_array_equal(column(dataset, "b"), [np.nan, np.nan, 3])
    assert column(dataset, "c") == ["7", "8", "8"]


def test_labels(load):
    text = "site,a,outcome\nx,1,0\nx,2,10\nx,3,2\nx,4,\nx,5,NA\n,6,2\n"
    dataset = load(text)
    assert dataset.classes == ("0", "2", "10")
    assert [note[:15] for note in dataset.notices] == ["Left out 2 of 6", "Left out 1 of 6"]
    for positive in (">0", "2,10", ["2", "10"], ">=1.5"):
        assert load(text, positive=positive).domains["x"].y.tolist() == [0, 1, 1]
    assert load(text, task="regression").domains["x"].y.tolist() == [0, 10, 2]
    assert load(text.replace("10", "0.5")).classes == ()


def test_too_many_classes_or_domains_are_refused(load, monkeypatch):
    monkeypatch.setattr(labels, "MAX_CLASSES", 1)
    with pytest.raises(InputError, match="2 classes, and the limit is 1"):
        load(CLEAN)
    monkeypatch.setattr(labels, "MAX_CLASSES", 2)
    monkeypatch.setattr(labels, "MAX_DOMAINS", 1)
    with pytest.raises(InputError, match=r"2 domains, and the limit is 1\. Give --domain a column"):
        load(CLEAN)


def test_the_encoding_is_fitted_on_training_rows_only(load):
    domains = load(CLEAN.replace("40,red", "40,green")).domains
    encoding = idag_data.fit_encoding([domains["NA"].x])
    assert encoding(domains["NA"].x).tolist() == [[0, 1, -0.5, 0.5], [0, -1, 0.5, -0.5]]
    np.testing.assert_allclose(encoding(domains["None"].x), [[0, 93, 0, 0], [0, -1010 / 150, 0, 0]])


def test_warnings(load, tmp_path):
    frame = pd.read_csv(write_hospitals(tmp_path / "made.csv"))
    options = {"label": "num", "domain": "dataset", "positive": ">0"}
    assert dataset_warnings(load(frame.to_csv(index=False), **options, ignore=["id", "chol"])) == []
    frame.loc[frame.dataset == "Hungary", ["oldpeak", "num"]] = np.nan, 1
    frame.iloc[1, 1:] = frame.iloc[0, 1:]
    messages = "\n".join(dataset_warnings(load(frame.to_csv(index=False), **options)))
    for part in (
        "'id' looks like a row id",
        "'chol' is always 0 in Switzerland. If that means unknown, pass --missing 'chol=0'",
        "'oldpeak' is empty in Hungary",
        "100% of Hungary",
        "lines 3.",
    ):
        assert part in messages


def test_the_heart_disease_table_gets_its_warnings(shared):
    dataset = idag_data.load(
        shared / "tables/heart-disease.csv", label="num", domain="dataset", positive=">0"
    )
    messages = "\n".join(dataset_warnings(dataset))
    assert "'id' looks like a row id" in messages
    assert "'chol' is always 0 in Switzerland" in messages
    assert sum(map(len, dataset.domains.values())) == 920


@given(
    st.lists(
        st.text("0123456789.-+eE", max_size=6)
        | st.integers(1000, 9999).map(lambda n: f"{n / 1000:.3f}"),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["1", "2,5", "2.5"]),
)
@settings(max_examples=300)
def test_the_fast_number_parser_agrees_with_the_general_one(cells, other):
    def outcome(padding):
        frame = pd.DataFrame(
            {"x": [padding + cell for cell in cells], "other": other}, dtype=object
        )
        table = Cells(frame, "t")
        try:
            return table.kind("x"), repr(table.numbers("x").tolist()), table.formats
        except InputError as error:
            return str(error)

    assert outcome("") == outcome(" ")  # A space forces the cell-by-cell path.
