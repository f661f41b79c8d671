"""The reference models of `idag fit`: the mean, and two of scikit-learn's at their defaults."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

MEAN, LINEAR, TREES = "the mean", "scikit-learn linear", "scikit-learn boosting"
COMPONENTS = 32
"""Of a backbone's features, the trees get this many principal components: all would take hours."""


def _models(x: NDArray[Any], y: NDArray[Any], is_table: bool, seed: int) -> dict[str, Any]:
    # Slow to import, and a report needs only this module's names.
    from sklearn import decomposition, dummy, ensemble, linear_model, pipeline, preprocessing

    if y.dtype.kind == "f":
        mean, linear = dummy.DummyRegressor(), linear_model.Ridge()
        trees = ensemble.HistGradientBoostingRegressor(random_state=seed)
    else:
        mean, linear = dummy.DummyClassifier(), linear_model.LogisticRegression(max_iter=1000)
        can_stratify = np.unique(y, return_counts=True)[1].min() > 1
        trees = ensemble.HistGradientBoostingClassifier(
            random_state=seed, early_stopping=can_stratify and len(y) > 10_000
        )
    reduced = [] if is_table else [decomposition.PCA(min(COMPONENTS, *x.shape), random_state=seed)]
    return {
        MEAN: mean,
        LINEAR: pipeline.make_pipeline(preprocessing.StandardScaler(), linear),
        TREES: pipeline.make_pipeline(*reduced, trees),
    }


def reference_outputs(
    x: NDArray[Any], y: NDArray[Any], new: NDArray[Any], outputs: int, is_table: bool, seed: int
) -> dict[str, NDArray[Any]]:
    """Fits each reference to x and y, and returns its logits or targets for the `new` rows."""
    from sklearn.exceptions import ConvergenceWarning

    models, predictions = _models(x, y, is_table, seed), {}
    for name, model in models.items():
        model = model if np.ptp(y) else models[MEAN]
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(x.astype(float), y)
        if y.dtype.kind == "f":
            predictions[name] = model.predict(new)[:, None]
        else:
            probabilities = np.zeros((len(new), outputs))
            probabilities[:, model.classes_] = model.predict_proba(new)
            predictions[name] = np.log(probabilities + 1e-30)
    return predictions
