"""`DomainClassifier` and `DomainRegressor`, in scikit-learn's own checks and tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.impute import SimpleImputer
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from idag_bench import DomainClassifier, DomainRegressor
from tests.support import clinics


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [DomainClassifier, DomainRegressor])
@pytest.mark.slow
def test_scikit_learns_checks_pass(kind):
    results = check_estimator(kind(folds=2))
    assert sum(each["status"] == "passed" for each in results) > 45
    check_dataframe_column_names_consistency(kind.__name__, kind(folds=2))


def test_groups_are_routed_through_a_pipeline_and_cross_validation():
    frame = clinics()
    x, pipeline = (
        frame.drop(columns=["site", "ill"]),
        make_pipeline(SimpleImputer(), DomainClassifier()),
    )
    with sklearn.config_context(enable_metadata_routing=True), pytest.warns(match="shortcuts: x3"):
        found = cross_val_score(
            pipeline, x, frame.ill, cv=LeaveOneGroupOut(), params={"groups": frame.site}
        )
    assert len(found) == 3 and found.min() > 0.6 and found.max() < 0.9


def test_a_frame_may_hold_text_dates_and_blanks():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "town": rng.choice(["north", "south", None], 50),
            "children": pd.Categorical(rng.choice(["0", "1", "2+"], 50)),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=50), "D"),
            "dose": np.where(rng.random(50) < 0.1, np.nan, rng.normal(size=50)),
        },
        index=rng.permutation(50),
    )
    y = 1e9 + 5 * x.town.map({"north": 1, "south": 0}).fillna(0.5) + 3 * (x.children == "2+")
    model = pickle.loads(pickle.dumps(DomainRegressor().fit(x, y, groups=["a", "b"] * 25)))
    assert model.score(x, y) > 0.9 and list(model.feature_names_in_) == list(x)
    low, high = model.predict_interval(x, 0.9).T
    assert y.between(low, high).mean() >= 0.9
    with pytest.warns(UserWarning, match="town has values unseen in training"):
        model.predict(x.assign(town="east"))
    with pytest.raises(ValueError, match="groups has blanks"):
        model.fit(x, y, groups=["a", None] * 25)
