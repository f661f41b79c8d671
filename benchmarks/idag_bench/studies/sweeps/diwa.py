"""DiWA (Rame and others, 2022): one model from the mean of a seed's draws."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from idag_bench.runs.data import RunData
from idag_bench.runs.preparing import Workspace
from idag_bench.runs.scoring import Scorer, merit
from idag_bench.runs.train import Run, begin, finish
from idag_bench.settings.config import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_bench.studies.sweeps.folder import SweepFolder
from idag_bench.studies.sweeps.selection import validation_scores
from idag_bench.studies.sweeps.study import Average, Trial
from idag_data.errors import listed
from idag_jax import Algorithm, FitResult, State
from idag_jax.training.averaging import Averager
from idag_jax.training.pixels import unpacked
from idag_jax.training.sharding import Layout

_AVERAGED = ("params", "model_state", "extra")


@dataclasses.dataclass(frozen=True)
class Total:
    """Holds the sum of some draws' states, so that only one draw need be in memory at a time.

    Numbers are summed in float64. Counters and flags are those of the first draw.
    """

    draws: tuple[int, ...] = ()
    sums: Any = None

    def plus(self, draw: int, state: State) -> "Total":
        def added(new: Any, old: Any = None) -> Any:
            if not jnp.issubdtype(new.dtype, jnp.floating):
                return new if old is None else old
            return np.asarray(new, np.float64) + (0 if old is None else old)

        own = {name: getattr(state, name) for name in _AVERAGED}
        sums = jax.tree.map(added, own, self.sums) if self.draws else jax.tree.map(added, own)
        return Total((*self.draws, draw), sums)

    def mean(self, like: State) -> State:
        def divided(total: Any, leaf: Any) -> Any:
            is_number = jnp.issubdtype(leaf.dtype, jnp.floating)
            return np.asarray(total / len(self.draws) if is_number else total, leaf.dtype)

        own = {name: getattr(like, name) for name in _AVERAGED}
        return like.replace(**jax.tree.map(divided, self.sums, own))


def summed(
    draws: Sequence[int], load: Callable[[int], State], score: Callable[[Total], float] | None
) -> Total:
    """Adds the draws in turn. With `score`, it leaves out any that would make that worse."""
    total, best = Total(), -np.inf
    for draw in draws:
        tried = total.plus(draw, load(draw))
        value = score(tried) if score else best
        if value >= best or not total.draws:
            total, best = tried, max(best, value)
    return total


def _best_first(folder: SweepFolder, trials: Sequence[Trial]) -> list[Trial]:
    """Ranks by training-domain validation, and leaves out the draws that diverged."""
    merits = {}
    for trial in trials:
        if result := folder.result(trial):
            value = merit(validation_scores(result["scores"], result), result["select_by"])
            merits[trial.draw] = np.nan_to_num(value, nan=-np.inf)
    return sorted((t for t in trials if t.draw in merits), key=lambda t: -merits[t.draw])


def _validation(scorer: Scorer, state: State) -> float:
    config = dataclasses.replace(scorer.config, selection="validation", track_test=False)
    scorer = dataclasses.replace(scorer, config=config)
    scorer.folder.append(record := scorer.validation_record(state))
    return scorer.selection_score(record)


def write_average(
    workspace: Workspace,
    run_data: RunData,
    folder: SweepFolder,
    average: Average,
    config: RunConfig,
) -> None:
    """Makes the average's run folder. `config` is a draw's, and `run_data` its split."""
    members = {trial.draw: trial for trial in _best_first(folder, average.members)}
    plain: dict[str, Any] = {"swad": False, "average_from": 0, "tensorboard": False}
    config = dataclasses.replace(config, steps=average.steps, **plain)
    run, facts = Run(config, folder.run(average)), {"diwa": average.kind}
    run.folder.drop_weights()
    prepared = workspace.prepare(run_data, config, run.folder, 0)
    (scorer,) = begin(prepared, [run], facts)
    data, algorithm = prepared.encoded, cast(Algorithm, prepared.model)

    like = algorithm.init(jax.random.key(config.seed), unpacked(next(data.batches(0))))
    given = ModelSettings.of(config).hyper()
    like = like.replace(
        hyper=like.hyper
        | {name: np.asarray(v, like.hyper[name].dtype) for name, v in given.items()},
        step=np.int32(average.steps),
    )
    full_pass = data.full_pass if algorithm.refitting else None
    averager = Averager(algorithm, Layout(), functools.partial(data.batches, 0), full_pass)

    def load(draw: int) -> State:
        return folder.run(members[draw]).model(like.replace(opt_state=None, hyper={}))

    def model(total: Total) -> State:
        state = total.mean(like)
        if len(total.draws) == 1:  # It is that draw's own model.
            return averager.layout.replicate(state)
        return averager.model(state, state.params)

    def score(total: Total) -> float:
        return _validation(scorer, model(total))

    total = summed(list(members), load, score if average.kind == "greedy" else None)
    state = model(total)
    run.folder.forget_records()  # Those of the averages that were only tried.
    _validation(scorer, state)
    run.folder.checkpoints.save_alone(state.replace(opt_state=None))
    draws = sorted(total.draws)
    report = {
        "kind": average.kind,
        "draws": draws,
        "among": average.among,
        "summary": f"The model is the mean of the weights of draw {listed(draws)}.",
    }
    finish(run_data, scorer, FitResult(state, state, []), {"selection": "diwa", "diwa": report})
