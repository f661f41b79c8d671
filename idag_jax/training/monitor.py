"""Logs, validates, selects and saves one model, on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from idag_jax.core.contract import State
from idag_jax.training import hosts, swad
from idag_jax.training.averaging import Averager, MovingAverage, means_of, with_means
from idag_jax.training.checkpoint import CheckpointError, Checkpoints, Selection
from idag_jax.training.domains import Domains
from idag_jax.training.scores import LOWER_IS_BETTER
from idag_jax.training.sharding import Layout
from idag_jax.training.stepper import copied

Record = dict[str, float]
Validate = Callable[[State], float | Mapping[str, float]]


class NonFiniteError(FloatingPointError):
    """Raised when training meets a NaN or an infinity. No checkpoint holds the bad values.

    Example:
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> try:
        ...     idag_jax.fit(algorithm, [batch | {"x": batch["x"] * np.nan}])
        ... except idag_jax.NonFiniteError:
        ...     print("Check the inputs, or lower the learning rate.")
        Check the inputs, or lower the learning rate.
    """


@dataclass(frozen=True)
class FitResult:
    """Holds the states and the records that `fit` returns.

    Attributes:
        state: The state after the last step.
        selected: The state to use. It is SWAD's average if there is one, or else the latest with
            the best validation score, or else the last. With `average_from`, it is the moving
            average as it stood at that step.
        history: The logged records of the steps that this call took.
        averaged_steps: The steps whose parameters were averaged into `selected`, if any were.
        last_average: With `average_from`, the moving average after the last step.
        domains: For flat batches, the values of their `domain` in the order of the domain axis.

    Example:
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> result = idag_jax.fit(algorithm, [batch])
        >>> algorithm.predict(result.selected, batch["x"][:, 0]).shape
        (8, 2)
    """

    state: State
    selected: State
    history: list[Record]
    averaged_steps: range | None = None
    last_average: State | None = None
    domains: Domains | None = None


class OutOfDataError(ValueError):
    """Raised when the batches end before `steps`. What was trained is checkpointed as usual.

    Attributes:
        result: The `FitResult` of the steps that were taken.

    Example:
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> try:
        ...     idag_jax.fit(algorithm, [batch] * 3, steps=10)
        ... except idag_jax.OutOfDataError as error:
        ...     print(error.result.state.step)
        3
    """

    result: FitResult


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Holds one model's options when several train together. `fit` describes the first five."""

    state: State | None = None
    validate: Validate | None = None
    select_by: str | None = None
    checkpoint_dir: str | Path | Checkpoints | None = None
    log: Callable[[Record], None] | None = None
    hyper: dict[str, float] | None = None
    """Values that replace those in a new state's `hyper`."""

    def checkpoints(self) -> Checkpoints | None:
        folder = self.checkpoint_dir
        return folder if isinstance(folder, Checkpoints | None) else Checkpoints(folder)


@jax.jit
def _are_finite(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.numpy.isfinite(leaf).all(), tree)


def _is_moving(state: State) -> bool:
    return isinstance(means_of(state), MovingAverage)


def _merit(scores: Mapping[str, float], name: str | None) -> float:
    """Returns the score that selects, with its sign turned if lower is better."""
    name = name or ("accuracy" if "accuracy" in scores else "loss")
    if name not in scores:
        raise ValueError(
            f"validate gave no {name!r} to select by. Set select_by to one of {sorted(scores)}."
        )
    return float(scores[name]) * (-1 if name in LOWER_IS_BETTER else 1)


class Monitor:
    """Logs, validates and saves one model. Its methods raise `NonFiniteError` on a bad state.

    With a moving average, it selects and saves the whole state, and makes the model from that.
    """

    def __init__(
        self,
        trial: Trial,
        checkpoints: Checkpoints | None,
        layout: Layout,
        domains: Domains | None,
        averager: Averager | None = None,
        config: swad.SwadConfig | None = None,
    ) -> None:
        self.trial, self.averager, self.swad_config = trial, averager, config
        self.layout, self.checkpoints, self.domains = layout, checkpoints, domains
        self.history: list[Record] = []
        self.selected: State | None = None
        self.selection = self._saved_selection = Selection()
        self._saved_step = -1
        self._logged = 0

    def restored(self, step: int, like: State) -> State:
        assert self.checkpoints
        self.selection = self._saved_selection = self.checkpoints.selection(step)
        self._saved_step = step
        if self.selection.step >= 0:
            selected = self.checkpoints.restore(self.selection.step, like)
            self.selected = self.layout.spread(self.layout.replicate(selected))
        state = self.checkpoints.restore(step, like)
        self.checkpoints.clear_cache()
        means = means_of(state)
        if _is_moving(state) and means.first_step != hosts.local(means_of(like).first_step):
            raise CheckpointError(
                f"The average in {self.checkpoints.folder} starts at step "
                f"{means.first_step}, so it cannot go on with another average_from."
            )
        return self.layout.replicate(state)

    def record(self, step: int, metrics: dict[str, NDArray[Any]]) -> None:
        """Makes a record from `metrics`, which has a row for each step since the last one."""
        finite = {name: np.isfinite(v).reshape(len(v), -1).all(1) for name, v in metrics.items()}
        if broken := [(rows.argmin(), name) for name, rows in finite.items() if not rows.all()]:
            row = min(broken)[0]
            terms = [name for at, name in broken if at == row and name != "loss"] or ["loss"]
            cause = ", ".join(f"{name} = {metrics[name][row]}" for name in terms)
            at = step - len(metrics[terms[0]]) + 1 + row
            raise NonFiniteError(f"Training stopped at non-finite values in step {at}: {cause}.")
        record: Record = {"step": step}
        for name, values in metrics.items():
            summary = values.max() if name.startswith("peak_") else values.mean(dtype=np.float64)
            record[name] = float(summary)
        self.history.append(record)

    def log(self) -> None:
        """Hands the new records to the user's `log`."""
        new, self._logged = self.history[self._logged :], len(self.history)
        if self.trial.log:
            for record in new:
                self.trial.log(record)

    def check(self, state: State) -> None:
        """Checks that the parameters are finite, since a finite loss can have a NaN gradient."""
        for path, finite in jax.tree.leaves_with_path(jax.device_get(_are_finite(state.params))):
            if not finite:
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                raise NonFiniteError(
                    f"Training stopped at step {state.step}: {name} is not finite."
                )

    def _score(self, scores: float | Mapping[str, float]) -> float:
        """Adds what `validate` gave to this step's record, and returns the score that selects."""
        record = self.history[-1]
        if isinstance(scores, Mapping):
            record.update({f"validation_{name}": float(score) for name, score in scores.items()})
            scores = _merit(scores, "loss" if self.swad_config else self.trial.select_by)
        record["validation"] = float(scores)
        return record["validation"]

    def forget_selection(self) -> None:
        self.selected, self.selection = None, Selection()

    def validate(self, state: State, on_schedule: bool, selectable: bool) -> State:
        if not self.trial.validate:
            return state
        model = self.averager.moving(state)[0] if self.averager and _is_moving(state) else state
        step, score = int(state.step), self._score(self.trial.validate(model))
        score = score if selectable else np.nan
        if self.swad_config and on_schedule:  # So that a continued run equals a longer one.
            averages = swad.observe(hosts.local(means_of(state)), -score, step, self.swad_config)
            return copied(with_means(state, self.layout.replicate(averages)))
        if not self.swad_config and score >= self.selection.score:
            self.selected = self.layout.spread(copied(state))
            self.selection = Selection(step, score)
        return state

    def save(self, state: State) -> None:
        """Keeps this checkpoint and the one before, each with the one that it selects."""
        if not self.checkpoints:
            return
        step = int(state.step)
        if self.selected is not None and self._saved_step < self.selection.step < step:
            self.checkpoints.save(self.selected, self.selection, domains=self.domains)
        keep = self.selection.step, self._saved_step, self._saved_selection.step
        self.checkpoints.save(self.layout.spread(state), self.selection, keep, self.domains)
        self._saved_step, self._saved_selection = step, self.selection

    def result(self, state: State) -> FitResult:
        selected = state if self.selected is None else self.layout.gathered(self.selected)
        if not self.averager:
            return FitResult(state, selected, self.history, domains=self.domains)
        steps: range | None
        if self.swad_config:
            params, steps = swad.chosen(means_of(state), state)
            average, last = self.averager.model(state, params), None
        else:
            average, steps = self.averager.moving(selected)
            is_last = int(selected.step) == int(state.step)
            last = average if is_last else self.averager.moving(state)[0]
        if self.checkpoints:
            self.checkpoints.averages.save_as_only(average.replace(opt_state=None))
        return FitResult(state, average, self.history, steps, last, self.domains)
