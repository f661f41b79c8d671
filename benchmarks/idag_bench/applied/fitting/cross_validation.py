"""Outer cross-validation: the whole method, choices included, run again without each fold."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from idag_bench.applied.fitting.references import reference_outputs
from idag_bench.runs.data import EncodedData
from idag_bench.runs.preprocessing import Preprocessing
from idag_bench.settings.model import ModelSettings
from idag_data import InputError
from idag_data.pipeline.passes import input_batches
from idag_jax import Solver, State
from idag_jax.solvers.conformal import conformal_of
from idag_jax.solvers.folds import assign_folds, domains_have_both_classes
from idag_jax.solvers.near_copies import copies_of, copy_groups
from idag_jax.solvers.threads import limit_threads
from idag_jax.training import scores
from idag_jax.training.evaluate import predict_all

COVERAGE = 0.9
MIN_SITE_ROWS = 20
"""A smaller site is trained on, but does not count toward the mean or the worst score."""

_FOLDS = 4


class FoldModel(NamedTuple):
    """Holds a solved model, and a mask of the rows that it never saw."""

    held: NDArray[np.bool_]
    solver: Solver
    state: State

    def outputs(self, x: NDArray[Any]) -> NDArray[np.float64]:
        outputs = predict_all(self.solver.predict, self.state, input_batches(x), least_rows=256)
        return outputs.astype(float)


@dataclass(frozen=True)
class CrossValidation:
    """Holds all the training rows, encoded, and the method to cross-validate on them."""

    batch: dict[str, NDArray[Any]]
    """As `Solver.solve` takes it."""
    sites: Sequence[str]
    origins: Sequence[str]
    """For a table, the column that each feature comes from."""
    fitted: Preprocessing
    model: ModelSettings
    seed: int
    class_embeddings: Any = None

    @classmethod
    def of(
        cls, data: EncodedData, model: ModelSettings, seed: int, names: Any = None
    ) -> "CrossValidation":
        """Gathers the training split. `names` are the class names' embeddings, if any."""
        batch = jax.tree.map(lambda *parts: np.concatenate(parts), *data.full_pass(views=True))
        batch.setdefault("domain", np.indices(batch["mask"].shape)[1])
        fitted = data.preprocessing
        return cls(batch, [*data.split.train], fitted.encoding.origins, fitted, model, seed, names)

    @functools.cached_property
    def rows(self) -> tuple[NDArray[Any], ...]:
        """x, y and the domain, without padding. A target is standardised."""
        return tuple(self.batch[key][self.batch["mask"]] for key in ("x", "y", "domain"))

    @functools.cached_property
    def copies(self) -> NDArray[np.intp] | None:
        """Each row's group of copies and near-copies, unless chance explains them."""
        return copy_groups(self.rows[0], self.rows[1], self.origins or None)

    @functools.cached_property
    def fold(self) -> NDArray[np.intp]:
        """Each row's outer fold."""
        _, y, domain = self.rows
        return assign_folds(domain, y, getattr(self.model.config, "folds", _FOLDS), self.copies)

    @functools.cached_property
    def score(self) -> str:
        """The name of the score by which models are compared."""
        (_, y, domain), classes = self.rows, self.fitted.classes
        if len(classes) == 2 and domains_have_both_classes(y, domain):
            return "auc"
        return "accuracy" if classes else "rmse"

    def training_rows(self, held: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Marks the rows that are neither in a left-out fold, nor copies of its rows."""
        rest = ~held & ~copies_of(held, self.copies)
        if not rest.any():
            raise InputError(
                "Every row of the other sites is a copy of one at a left-out site, so no score "
                "would be honest. Keep one row of each, or leave --domain out."
            )
        return rest

    def copy_counts(self) -> dict[str, int]:
        """Counts the rows that have a copy, and those dropped from some fold's training for it."""
        if self.copies is None:
            return {"rows": 0, "dropped": 0}
        dropped = [copies_of(self.fold == number, self.copies) for number in np.unique(self.fold)]
        rows = np.bincount(self.copies)[self.copies] > 1
        return {"rows": int(rows.sum()), "dropped": int(np.any(dropped, axis=0).sum())}

    def fold_models(self) -> Iterator[FoldModel]:
        """Solves the model without each fold in turn."""
        model, count = self.model, int(self.fold.max()) + 1
        if hasattr(model.config, "folds"):  # With one fold fewer inside, many fits are reused.
            inner = dataclasses.replace(model.config, folds=max(count - 1, 2))
            model = dataclasses.replace(model, config=inner)
        solver = model.build_solver(self.fitted.task, self.class_embeddings, self.origins)
        unsolved = solver.init(jax.random.key(self.seed), {"x": self.batch["x"][:1]})
        for held in (self.fold == number for number in range(count)):
            mask = self.batch["mask"].copy()
            mask[self.batch["mask"]] = self.training_rows(held)
            yield FoldModel(held, solver, solver.solve(unsolved, self.batch | {"mask": mask}))


class LeftOut(NamedTuple):
    """Holds each row's outputs from the models that did not see its fold."""

    outputs: dict[str, NDArray[np.float64]]
    """By name: the method first, then the references."""
    covered: NDArray[np.float64]
    """1 where the label was in its set or interval, and NaN if the method gives none."""
    folds: list[FoldModel]


def predict_left_out(
    problem: CrossValidation,
    advance: Callable[[int, str], None],
    test_x: NDArray[Any] | None = None,
) -> LeftOut:
    """Predicts each fold by the method and by the references, fitted to the other folds.

    `advance` is told how many folds are done. `test_x` replaces x in predicting, if it is given.
    """
    (x, y, _), width = problem.rows, problem.fitted.task.num_outputs
    result, is_table = LeftOut({}, np.full(len(y), np.nan), []), bool(problem.origins)
    for fold in problem.fold_models():
        held, new = fold.held, (x if test_x is None else test_x)[fold.held]
        outputs, train = fold.outputs(new), problem.training_rows(held)
        with limit_threads(x.size, "openmp"):
            references = reference_outputs(x[train], y[train], new, width, is_table, problem.seed)
        for name, values in ({problem.model.spec.name: outputs} | references).items():
            result.outputs.setdefault(name, np.zeros((len(y), width)))[held] = values
        if (conformal := conformal_of(fold.state)) and problem.fitted.classes:
            result.covered[held] = conformal.sets(outputs, COVERAGE)[np.arange(len(new)), y[held]]
        elif conformal:
            lower, upper = conformal.intervals(outputs, COVERAGE).T
            result.covered[held] = (lower <= y[held]) & (y[held] <= upper)
        result.folds.append(fold)
        advance(len(result.folds), "")
    return result


def rows_by_site(domain: NDArray[Any], sites: int) -> list[NDArray[np.intp]]:
    """Returns the indices of each site's rows."""
    ends = np.cumsum(np.bincount(domain, minlength=sites))
    return np.split(np.argsort(domain, kind="stable"), ends[:-1])


def score_sites(problem: CrossValidation, left_out: LeftOut) -> list[dict[str, Any]]:
    """Scores every model at each site. With one site, its folds stand in for sites."""
    (_, y, domain), names, units = problem.rows, problem.sites, problem.fitted.in_units
    if len(names) == 1:
        domain, names = problem.fold, [f"part {n + 1}" for n in range(problem.fold.max() + 1)]
    sites: list[dict[str, Any]] = []
    for name, rows in zip(names, rows_by_site(domain, len(names)), strict=True):
        task, labels = problem.fitted.task, units(y[rows])
        values = {
            model: scores.scores(task, units(outputs[rows]), labels)[problem.score]
            for model, outputs in left_out.outputs.items()
        }
        covered = float(left_out.covered[rows].mean())
        sites.append({"site": name, "rows": len(rows), "scores": values, "covered": covered})
    scored = [site for site in sites if np.isfinite([*site["scores"].values()]).all()]
    large = [site for site in scored if site["rows"] >= MIN_SITE_ROWS]
    counted = {site["site"] for site in large or scored}
    return [site | {"counted": site["site"] in counted} for site in sites]
