"""Rows that are unlike the training sites'."""

import numpy as np
import pandas as pd

from idag_data.pipeline.encoding import Encoding
from idag_data.tables.encoding import Column
from idag_data.tables.formats import TableRows
from idag_data.tables.novelty import OutOfRange, fit_profile

NAMES = ["height", "dose"]
ENCODING = Encoding("table", (2,), columns=tuple(Column(name, "number", 0, 1) for name in NAMES))


def messages(profile, *parts):
    out_of_range = OutOfRange(ENCODING, profile)
    for x in parts:
        out_of_range.encode(TableRows(pd.DataFrame(x, columns=NAMES)))
    return " ".join(out_of_range.notices())


def site(height, shift=0, rows=200):
    """Each site has one height above the sea."""
    doses = np.random.default_rng(rows).normal(shift, size=rows)
    return np.column_stack([np.full(rows, height), doses]).astype("f")


def test_a_mixture_of_sites_gives_no_warning_and_a_shifted_site_does():
    sites = [site(height) for height in range(5)]
    profile = fit_profile([*sites, site(2, shift=3, rows=2)])

    def notices(x):
        return messages(profile, x)

    assert notices(np.vstack(sites)) == notices(site(2.5)) == notices(site(1, 0.5)) == ""
    assert "in height, so" in notices(site(5)) and "in dose, so" in notices(site(1, 2))
    assert notices(site(1, 2, rows=3)) == ""  # Chance could do that.


def test_warnings_do_not_depend_on_how_rows_are_chunked():
    profile = fit_profile([site(height) for height in range(5)])
    x = site(5)
    x[[3, 150], 1], x[[4, 190], 1] = 50, 1e6
    whole = messages(profile, x)
    assert "blank: 1000000.0." in whole and "in height, so" in whole and "2 of 200 rows" in whole
    assert messages(profile, *np.array_split(x, 67)) == whole
