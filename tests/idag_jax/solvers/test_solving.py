"""Solving shows its stages, stops at a signal, and leaves other jobs their cores."""

import dataclasses
import signal

import numpy as np
import pytest

import idag_jax
from idag_jax.solvers import threads
from idag_jax.solvers.watching import watched

TASK = idag_jax.Classification(2)
X = np.random.default_rng(0).normal(size=(16, 3, 2)).astype(np.float32)
BATCH = {"x": X, "y": (X[..., 0] > 0).astype(np.int32)}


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
