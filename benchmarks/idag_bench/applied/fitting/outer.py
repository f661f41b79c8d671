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
from idag_jax.solvers.conformal import left_out_errors
from idag_jax.solvers.folds import deal, have_both_classes
from idag_jax.solvers.near_copies import copies_of, copy_groups
from idag_jax.solvers.threads import threads_for
from idag_jax.training import scores
from idag_jax.training.evaluate import predict_all

COVERAGE = 0.9
LEAST_ROWS = 20
"""A smaller site trains, but is left out of means and of the worst."""

_FOLDS = 4


def outputs_of(algorithm: Solver, state: State, x: NDArray[Any]) -> NDArray[np.float64]:
    found = predict_all(algorithm.predict, state, input_batches(x), least_rows=256)
    return found.astype(float)


class Fold(NamedTuple):
    """Holds a model, and the rows that it never saw."""

    held: NDArray[np.bool_]
    algorithm: Solver
    state: State


@dataclass(frozen=True)
class Problem:
    """Holds all the training rows, encoded, and the method that is to be judged on them."""

    batch: dict[str, NDArray[Any]]
    """As `Solver.solve` takes it."""
    sites: Sequence[str]
    origins: Sequence[str]
    """For a table, the column behind each feature."""
    fitted: Preprocessing
    model: ModelSettings
    seed: int
    class_embeddings: Any = None

    @classmethod
    def of(cls, data: EncodedData, model: ModelSettings, seed: int, names: Any = None) -> "Problem":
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

    def trains(self, held: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Marks the rows that train when a fold is left out: the others, but for its copies."""
        rest = ~held & ~copies_of(held, self.copies)
        if not rest.any():
            raise InputError(
                "Every row of the other sites is a copy of one at a left-out site, so no score "
                "would be honest. Keep one row of each, or leave --domain out."
            )
        return rest

    def copy_counts(self) -> dict[str, int]:
        """Counts the rows that have a copy, and those that some fold did not train on for it."""
        if self.copies is None:
            return {"rows": 0, "dropped": 0}
        dropped = [copies_of(self.fold == each, self.copies) for each in np.unique(self.fold)]
        rows = np.bincount(self.copies)[self.copies] > 1
        return {"rows": int(rows.sum()), "dropped": int(np.any(dropped, axis=0).sum())}

    @functools.cached_property
    def fold(self) -> NDArray[np.intp]:
        _, y, domain = self.rows
        return deal(domain, y, getattr(self.model.config, "folds", _FOLDS), self.copies)

    @functools.cached_property
    def score(self) -> str:
        (_, y, domain), classes = self.rows, self.fitted.classes
        if len(classes) == 2 and have_both_classes(y, domain):
            return "auc"
        return "accuracy" if classes else "rmse"

    def folds(self) -> Iterator[Fold]:
        """Solves without each fold. With one fold fewer inside, many of the fits are repeats."""
        model, count = self.model, int(self.fold.max()) + 1
        if hasattr(model.config, "folds"):
            inner = dataclasses.replace(model.config, folds=max(count - 1, 2))
            model = dataclasses.replace(model, config=inner)
        algorithm = model.build_solver(self.fitted.task, self.class_embeddings, self.origins)
        first = algorithm.init(jax.random.key(self.seed), {"x": self.batch["x"][:1]})
        for held in (self.fold == each for each in range(count)):
            mask = self.batch["mask"].copy()
            mask[self.batch["mask"]] = self.trains(held)
            yield Fold(held, algorithm, algorithm.solve(first, self.batch | {"mask": mask}))


class LeftOut(NamedTuple):
    """Holds each row's outputs from the models that did not see its fold."""

    outputs: dict[str, NDArray[np.float64]]
    """By name: the method first, then the references."""
    covered: NDArray[np.float64]
    """1 where the label was in its set or interval, and NaN if the method gives none."""
    folds: list[Fold]


def leave_out(
    problem: Problem, advance: Callable[[int, str], None], shown: NDArray[Any] | None = None
) -> LeftOut:
    """`shown` stands in for x wherever a row is predicted, and not trained on."""
    (x, y, _), width = problem.rows, problem.fitted.task.num_outputs
    found = LeftOut({}, np.full(len(y), np.nan), [])
    for fold in problem.folds():
        held, new = fold.held, (x if shown is None else shown)[fold.held]
        own = outputs_of(fold.algorithm, fold.state, new)
        seen = problem.trains(held)
        with threads_for(x.size):
            others = reference_outputs(
                x[seen], y[seen], new, width, bool(problem.origins), problem.seed
            )
        for name, outputs in ({problem.model.spec.name: own} | others).items():
            found.outputs.setdefault(name, np.zeros((len(y), width)))[held] = outputs
        if (conformal := left_out_errors(fold.state)) and problem.fitted.classes:
            found.covered[held] = conformal.sets(own, COVERAGE)[np.arange(len(own)), y[held]]
        elif conformal:
            lower, upper = conformal.intervals(own, COVERAGE).T
            found.covered[held] = (lower <= y[held]) & (y[held] <= upper)
        found.folds.append(fold)
        advance(len(found.folds), "")
    return found


def by_site(problem: Problem, left_out: LeftOut) -> list[dict[str, Any]]:
    """Scores every model at each site. With one site, its folds stand in for sites."""
    (_, y, domain), names, units = problem.rows, problem.sites, problem.fitted.in_units
    if len(names) == 1:
        domain, names = problem.fold, [f"part {n + 1}" for n in range(problem.fold.max() + 1)]
    found: list[dict[str, Any]] = []
    ends = np.cumsum(np.bincount(domain, minlength=len(names)))
    for name, own in zip(names, np.split(np.argsort(domain, kind="stable"), ends), strict=False):
        values = {
            model: scores.scores(problem.fitted.task, units(outputs[own]), units(y[own]))
            for model, outputs in left_out.outputs.items()
        }
        found.append(
            {
                "site": name,
                "rows": len(own),
                "scores": {model: each[problem.score] for model, each in values.items()},
                "covered": float(left_out.covered[own].mean()),
            }
        )
    defined = [each for each in found if np.isfinite([*each["scores"].values()]).all()]
    counted = [each for each in defined if each["rows"] >= LEAST_ROWS] or defined
    counted_sites = {each["site"] for each in counted}
    return [each | {"counted": each["site"] in counted_sites} for each in found]
