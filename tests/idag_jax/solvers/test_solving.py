"""Solving shows its stages, says why it stopped, stops at a signal, and shares the cores."""

import dataclasses
import signal

import jax
import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import idag_jax
from idag_jax.solvers import objective, threads
from idag_jax.solvers.auto import SPEC as AUTO
from idag_jax.solvers.lbfgs import Status, lbfgs
from idag_jax.solvers.progress import watched

TASK = idag_jax.Classification(2)
X = np.random.default_rng(0).normal(size=(16, 3, 2)).astype(np.float32)
BATCH = {"x": X, "y": (X[..., 0] > 0).astype(np.int32)}


@pytest.mark.parametrize(
    ("sign", "iterations", "expected"),
    [
        (1, 100, Status.CONVERGED),
        (1, 2, Status.ITERATION_LIMIT),
        (-1, 100, Status.LINE_SEARCH_FAILED),
    ],
)
def test_lbfgs_says_why_it_stopped(sign, iterations, expected):
    point, status = lbfgs(
        lambda x: (rosen(x), sign * rosen_der(x)), np.zeros(2), maxiter=iterations
    )
    assert status is expected
    assert np.allclose(point, 1, atol=1e-3) == (status is Status.CONVERGED)


@pytest.mark.parametrize(("options", "seed"), [({"columns": [0, 1]}, 101), ({}, 0)])
def test_the_report_names_the_solves_that_did_not_converge(monkeypatch, options, seed):
    batch = BATCH | {"y": np.random.default_rng(1).integers(2, size=(16, 3))}

    def report(seed):  # A table's fits are cached by their seed, so no other test may use these.
        solver = idag_jax.auto(task=TASK, **options)
        return AUTO.report(solver.solve(solver.init(jax.random.key(seed), batch), batch), [])

    assert "fits on folds (iteration limit)" not in report(seed)["summary"]
    monkeypatch.setattr(objective, "lbfgs", lambda *args, **_: lbfgs(*args, maxiter=1))
    stopped = report(seed + 1)
    folds, final, *_ = stopped["unconverged"]
    assert (folds["stage"], final["stage"]) == ("fits on folds", "final fits")
    assert final["reason"] == "iteration limit" and 0 < final["count"] <= final["of"]
    assert (
        f"Did not converge: {folds['count']} of {folds['of']} fits on folds" in stopped["summary"]
    )


def test_a_signal_does_not_wait_for_the_solver(tmp_path):
    algorithm, reached = idag_jax.linear_probe(task=TASK), []

    def solve(state, batch):
        signal.raise_signal(signal.SIGINT)
        reached.append("the end")
        return state

    algorithm, before = dataclasses.replace(algorithm, solve=solve), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        idag_jax.fit(algorithm, [BATCH], full_pass=[BATCH], checkpoint_dir=tmp_path)
    assert not reached
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize(
    ("options", "first"), [({"columns": [0, 1]}, "fit 1 of 4: linear"), ({}, "fold 1, head 1")]
)
def test_a_watcher_sees_the_stages_and_can_end_the_solve(options, first):
    def watcher(stage):
        if stage.startswith(first):
            raise InterruptedError

    with watched(watcher), pytest.raises(InterruptedError):
        idag_jax.fit(idag_jax.auto(task=TASK, **options), [BATCH], full_pass=[BATCH])


@pytest.mark.parametrize(
    ("cores", "rivals", "idle"), [(2, 0, 2), (2, 1, 1), (16, 6, 10), (8, 30, 1)]
)
def test_threads_take_only_the_idle_cores(monkeypatch, cores, rivals, idle):
    monkeypatch.setattr(threads, "_cores_granted", lambda n: 0.99 * n * n / (n + rivals))
    assert threads.idle_cores(cores) == idle
