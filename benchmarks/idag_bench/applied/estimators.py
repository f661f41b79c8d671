"""The table model of `idag fit`, as scikit-learn estimators."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

import idag_jax
from idag_data import fit_encoding
from idag_data.options import Options
from idag_data.pipeline.passes import input_batches
from idag_data.sources.arrays import as_rows
from idag_data.tables.cells import Cells
from idag_data.tables.formats import KnownColumns
from idag_data.tables.novelty import OutOfRange, fit_profile
from idag_data.tables.reader import read_frame
from idag_data.tables.scale import clip_outliers
from idag_data.tables.source import feature_columns, known_columns
from idag_jax.core.tasks import Task
from idag_jax.training.evaluate import predict_all


@functools.lru_cache(8)  # The same `predict` function is not traced and compiled again.
def _table_solver(
    task: Task, origins: tuple[str, ...], config: idag_jax.AutoConfig | None = None
) -> idag_jax.Solver:
    return idag_jax.auto(task=task, config=config, columns=pd.factorize(np.array(origins))[0])


class _DomainEstimator(BaseEstimator):
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        *,
        folds: int = 4,
        keep: Sequence[str] = (),
        keep_shortcuts: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.folds = folds
        self.keep = keep
        self.keep_shortcuts = keep_shortcuts
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read_table(self, X: Any, reset: bool) -> Any:
        """Reads a frame's columns as a file's are read. Anything else must hold numbers."""
        if not isinstance(X, pd.DataFrame) or X.empty:
            X = validate_data(self, X, reset=reset, dtype=float, ensure_all_finite="allow-nan")
            if reset or all(kind == "number" for kind in self._encoding.kinds.values()):
                rows: Any = as_rows(X, "X")
                return rows if reset else type(rows)(rows.frame.set_axis(self._names, axis=1))
            X = pd.DataFrame(X)
        else:
            validate_data(self, X, reset=reset, skip_check_array=True)
        frame = read_frame(X.reset_index(drop=True), "X")
        if reset:
            rows = feature_columns(Cells(frame, "X"), Options(keep=tuple(self.keep)))[0]
            if ids := [name for name in frame if name not in rows.frame]:
                warnings.warn(
                    f"Left out as identifiers: {', '.join(ids)}. To use one, name it in keep.",
                    stacklevel=4,
                )
            return dataclasses.replace(rows, frame=rows.frame.reindex(columns=frame.columns))
        known = KnownColumns(self._encoding.columns)
        return known_columns(frame.set_axis(self._names, axis=1), "X", known, Options())

    def _solve(self, rows: Any, y: NDArray[Any], groups: Any, task: Task) -> Self:
        check_consistent_length(rows, y, groups)
        sites = np.zeros(len(y)) if groups is None else column_or_1d(np.asarray(groups, object))
        if pd.isna(sites).any():
            raise ValueError("groups has blanks: every row needs a site.")
        domain = pd.factorize(sites)[0]
        self._encoding = fit_encoding([rows], robust=True)
        self._names, self._task = list(self._encoding.kinds), task
        x = np.asarray(self._encoding(rows))
        self._profile = fit_profile(x[domain == site] for site in range(domain.max() + 1))
        seed = self.random_state
        seed = seed if isinstance(seed, int) else check_random_state(seed).randint(2**31)
        config = idag_jax.AutoConfig(folds=self.folds, keep_shortcuts=self.keep_shortcuts)
        solver = _table_solver(task, tuple(self._encoding.origins), config)
        batch = {"x": x[:, None], "y": y[:, None], "domain": domain[:, None]}
        unsolved = solver.init(jax.random.key(seed), {"x": batch["x"][:1]})
        self._state = jax.device_get(solver.solve(unsolved, batch))
        flagged = np.array(self._encoding.origins)[self._state.extra["notes"]["shortcuts"]]
        self.shortcuts_ = list(dict.fromkeys(flagged.tolist()))
        if self.shortcuts_ and not self.keep_shortcuts:
            warnings.warn(
                f"Left out as likely shortcuts: {', '.join(self.shortcuts_)}. Each follows the "
                "label and no other column, more strongly at some sites than at others. To use "
                "them anyway, set keep_shortcuts=True.",
                stacklevel=3,
            )
        if self._state.extra["shortcuts"].projection.size:
            warnings.warn(
                "Left out as a likely shortcut: a mixture of columns that follows the label more "
                "strongly at some sites than at others. To use it anyway, set keep_shortcuts=True.",
                stacklevel=3,
            )
        return self

    def _outputs(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self, "shortcuts_")
        rows = self._read_table(X, reset=False)
        out_of_range = OutOfRange(self._encoding, self._profile)
        x = np.asarray(out_of_range.encode(rows))
        for notice in out_of_range.notices():
            warnings.warn(notice, stacklevel=3)
        predict = _table_solver(self._task, tuple(self._encoding.origins)).predict
        return predict_all(predict, self._state, input_batches(x, 256), least_rows=256).astype(
            float
        )

    def _check_labels(self, y: Any, dtype: Any) -> NDArray[Any]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = check_array(y, ensure_2d=False, dtype=dtype, input_name="y", estimator=self)
        return column_or_1d(y, warn=True)


class DomainClassifier(ClassifierMixin, _DomainEstimator):
    """Fits the classifier that does best at sites that it has not seen, as `idag fit` does.

    It leaves out the `groups` in turn, blends linear models, networks and boosted trees, and refits
    on all rows. Its probabilities are calibrated on the left-out groups. `X` may be a data frame
    with text, dates and blanks. With metadata routing on, it asks for `groups` by default.

    Args:
        folds: With more groups than this, they are left out in so many sets.
        keep: A data frame's columns to learn from though they look like ids or names.
        keep_shortcuts: Whether to use the columns in `shortcuts_`.
        random_state: Seeds the networks and the trees.

    Attributes:
        classes_: The classes, in the order of the probabilities.
        shortcuts_: The columns that follow the label alone, more strongly in some groups than in
            others. An array's are called x0, x1, ….

    Example:
        >>> X = patients[["age", "dose"]]
        >>> model = idag_bench.DomainClassifier().fit(X, patients.ill, groups=patients.site)
        >>> model.predict_proba(X).shape, model.predict_set(X, coverage=0.9).shape
        ((300, 2), (300, 2))
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fits the model. `groups` names each row's site; without it, folds are random."""
        rows, y = self._read_table(X, reset=True), self._check_labels(y, None)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, so there is nothing to learn.")
        return self._solve(rows, codes, groups, idag_jax.Classification(len(self.classes_)))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Returns [rows, classes] probabilities."""
        return softmax(self._outputs(X), axis=1)

    def predict(self, X: Any) -> NDArray[Any]:
        """Returns each row's likeliest class."""
        likeliest = self._outputs(X).argmax(1)
        return self.classes_[likeliest]

    def predict_set(self, X: Any, coverage: float = 0.9) -> NDArray[np.bool_]:
        """Returns [rows, classes] flags that hold the label for this share of a new site's rows."""
        logits = self._outputs(X)
        return self._state.extra["conformal"].sets(logits, coverage)


class DomainRegressor(RegressorMixin, _DomainEstimator):
    """Fits the regression that does best at sites that it has not seen, as `idag fit` does.

    It is `DomainClassifier` for a numeric target.

    Args:
        folds: With more groups than this, they are left out in so many sets.
        keep: A data frame's columns to learn from though they look like ids or names.
        keep_shortcuts: Whether to use the columns in `shortcuts_`.
        random_state: Seeds the networks and the trees.

    Attributes:
        shortcuts_: The columns that follow the target alone, more strongly in some groups than in
            others. An array's are called x0, x1, ….

    Example:
        >>> X = patients[["dose", "ill"]]
        >>> model = idag_bench.DomainRegressor().fit(X, patients.age, groups=patients.site)
        >>> model.predict(X).shape, model.predict_interval(X, coverage=0.9).shape
        ((300,), (300, 2))
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fits the model. `groups` names each row's site; without it, folds are random."""
        rows, y = self._read_table(X, reset=True), self._check_labels(y, float)
        self._centre, self._spread = clip_outliers(y).mean(), clip_outliers(y).std() or 1.0
        return self._solve(rows, (y - self._centre) / self._spread, groups, idag_jax.Regression())

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Returns each row's target."""
        return self._outputs(X)[:, 0] * self._spread + self._centre

    def predict_interval(self, X: Any, coverage: float = 0.9) -> NDArray[np.float64]:
        """Returns [rows, 2] bounds that hold the target for this share of a new site's rows."""
        outputs = self._outputs(X)
        bounds = self._state.extra["conformal"].intervals(outputs, coverage)
        return bounds * self._spread + self._centre
