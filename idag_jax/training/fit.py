"""`fit`: the training loop for one model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from idag_jax.core.contract import Algorithm, Solver, State
from idag_jax.training.buckets import local_copy
from idag_jax.training.checkpoint import Checkpoints
from idag_jax.training.feed import Batches, FullPass
from idag_jax.training.head_first import with_head_first
from idag_jax.training.locks import writing_checkpoints
from idag_jax.training.loop import Plan, fit_together
from idag_jax.training.monitor import (
    FitResult,
    NonFiniteError,
    OutOfDataError,
    Record,
    Trial,
    Validate,
)
from idag_jax.training.solving import fit_solver
from idag_jax.training.swad import SwadConfig


def _out_of_data(result: FitResult, steps: int, folder: object) -> OutOfDataError:
    error = OutOfDataError(
        f"The batches ran out after step {int(result.state.step)} of {steps}. Repeat them: call "
        ".repeat() on a tf.data or Grain dataset, give a Grain sampler num_epochs=None, or pass "
        "(batch for _ in itertools.count() for batch in loader). Or leave out steps, to train "
        "until they end."
        + (f" What was trained is saved in {getattr(folder, 'folder', folder)}." if folder else "")
    )
    error.result = result
    return error


def fit(
    algorithm: Algorithm | Solver,
    batches: Batches,
    *,
    steps: int | None = None,
    seed: int = 0,
    state: State | None = None,
    domains: int | Sequence[int | str] | None = None,
    validate: Validate | None = None,
    select_by: str | None = None,
    validate_every: int = 100,
    full_pass: FullPass | None = None,
    checkpoint_dir: str | Path | Checkpoints | None = None,
    checkpoint_every: int = 500,
    log: Callable[[Record], None] | None = None,
    log_every: int = 10,
    devices: Sequence[Any] | None = None,
    swad: SwadConfig | None = None,
    average_from: int = 0,
    head_first: int = 0,
    shard_state: bool = False,
) -> FitResult:
    """Trains a model on all devices, and resumes if `checkpoint_dir` holds a checkpoint.

    Under `jax.distributed` every process calls it, with its own part of each batch and of the pass.

    Args:
        algorithm: Anything that keeps the `Algorithm` contract. A `Solver` takes no steps: it is
            solved on `full_pass`, then validated and saved.
        batches: An iterable, such as a `tf.data.Dataset`, a PyTorch `DataLoader` or Grain's, or a
            function from the first step to one. On resuming, an iterable is wound forward past the
            batches already used. A batch is a dict, `(x, y)` or `(x, y, domain)`. Its arrays are
            [batch, domain, ...], or flat, [rows, ...], with each row's `domain` as an integer or a
            name. Flat batches are regrouped, with a `mask`. `x` may be a pytree.
        steps: The step to stop at. By default, training goes on until the batches end.
        seed: For `algorithm.init`.
        state: A state to go on from, in place of a new one. It is copied, not consumed.
        domains: For flat batches, the values of `domain` in the order to give them, or their
            number. By default they are the checkpoint's, or else those of the first 100 batches,
            sorted. The factory's `num_domains` also serves as the number.
        validate: Scores a state, with a number for which higher is better, or with a dict such as
            `evaluate` gives. It is also called after the last step. A state from the algorithm's
            warm-up is scored, but never selected.
        select_by: Which of a dict's scores selects: by default `accuracy`, or without one `loss`.
            Lower is better for `loss`, `rmse`, `mae` and `calibration_error`.
        validate_every: The number of steps between validations.
        full_pass: A loader of every training example once, or a function that gives one, for a
            `Solver` or an algorithm with `refitting`. Its batches take the same forms as `batches`.
            By default `batches` serves if it is a list, and otherwise its first 200 batches do;
            examples that these repeat make chance patterns look real.
        checkpoint_dir: Written every `checkpoint_every` steps, last, and before Ctrl-C or SIGTERM
            takes effect. The last two checkpoints and those that they select are kept. A damaged
            one is set aside with a warning. It may be a `gs://` URL. A second writer is refused.
        checkpoint_every: The number of steps between checkpoints.
        log: Receives `step` and the metrics' means since the last record (maxima, for those named
            `peak_…`): every `log_every` steps, and before each validation and checkpoint. A record
            arrives once the next one's steps are under way, so the device never waits for it. A
            validated step's record also has the score that selects, as `validation`, and each of a
            dict's scores, as in `validation_accuracy`.
        log_every: The number of steps between records.
        devices: The devices to use, if not all.
        swad: Selects the parameters' mean over the validation loss's valley. `validate` must then
            give minus that loss, or a dict with `loss`.
        average_from: Validates and selects the parameters' mean over all steps from this one on,
            or from the end of the algorithm's warm-up. Training is not changed. 0 is no average.
        head_first: For this many steps, only what follows the backbone trains.
        shard_state: Splits the parameters and the optimiser's state over the devices between
            steps, to save memory. The results and the checkpoints are the same.

    Returns:
        A `FitResult`, with the last state, the selected state and the records.

    Raises:
        NonFiniteError: If training meets a NaN or an infinity. It names the step and the term.
        OutOfDataError: If the batches end before `steps`.

    Example:
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> result = idag_jax.fit(algorithm, [batch] * 20)
        >>> [record["step"] for record in result.history]
        [10, 20]
        >>> x, y = batch["x"][:, 0], batch["y"][:, 0]
        >>> flat = (x, y, ["photo"] * 5 + ["art"] * 3)
        >>> idag_jax.fit(algorithm, [flat] * 20).domains
        ('art', 'photo')
    """
    plan = Plan(
        steps=steps,
        seed=seed,
        domains=domains,
        validate_every=validate_every,
        full_pass=full_pass,
        checkpoint_every=checkpoint_every,
        log_every=log_every,
        devices=devices,
        swad=swad,
        average_from=average_from,
        shard_state=shard_state,
    )
    with local_copy(checkpoint_dir, writing=True) as folder, writing_checkpoints(folder):
        trial = Trial(
            state=state, validate=validate, select_by=select_by, checkpoint_dir=folder, log=log
        )
        if isinstance(algorithm, Solver):
            return fit_solver(algorithm, batches, trial, plan)
        (result,) = fit_together(with_head_first(algorithm, head_first), batches, [trial], plan)
    if isinstance(result, NonFiniteError):
        raise result
    if steps is not None and int(result.state.step) < steps:
        raise _out_of_data(result, steps, checkpoint_dir)
    return result
