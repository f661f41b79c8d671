"""TensorFlow, imported at first use, and Python functions as stages of a tf.data pipeline."""

import atexit
import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from idag_data.pipeline.nested import leaves, map_leaves

LAST_STEP = 2**62
"""Where an endless range of steps stops."""

_POLL_SECONDS = 0.02


@functools.cache
def tensorflow() -> Any:
    """Imports TensorFlow at first use, because that takes seconds, and keeps it off the GPUs."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # Importing JAX sets it to 1.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Of no use here, and it announces itself.
    import tensorflow as tf

    # A program that already runs TensorFlow on its GPUs can no longer hide them.
    with contextlib.suppress(RuntimeError):
        if tf.config.get_visible_devices("GPU"):
            tf.config.set_visible_devices([], "GPU")
    return tf


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a stage as plain TensorFlow calls, which spares it AutoGraph's slow rewriting."""
    return tensorflow().autograph.experimental.do_not_convert(function)


class _ExitGate:
    """Keeps TensorFlow's threads out of Python once the program starts to exit.

    A thread that asks a finalising interpreter for the GIL is never given it, so an iterator that
    was still prefetching would hang or abort the process.
    """

    def __init__(self) -> None:
        tf = tensorflow()
        with tf.init_scope(), tf.device("CPU"):
            self.is_open = tf.Variable(True, trainable=False)
        self.calls: list[None] = []  # One entry for each call under way; appending is atomic.
        atexit.register(self._close)

    def _close(self) -> None:
        self.is_open.assign(False)
        time.sleep(_POLL_SECONDS)  # Threads just past the gate now get the GIL.
        while self.calls:
            time.sleep(_POLL_SECONDS)


_gate = functools.cache(_ExitGate)


def python_stage(function: Callable[..., Any], specs: Any) -> Callable[..., Any]:
    """Wraps a function of NumPy arrays for `Dataset.map`.

    Args:
        function: Returns a tree of arrays that depends on its arguments alone.
        specs: The same tree with a `tf.TensorSpec` for each array.
    """
    tf, gate = tensorflow(), _gate()
    flat_specs: Sequence[Any] = leaves(specs)

    def call(*arguments: Any) -> list[Any]:
        gate.calls.append(None)
        try:
            arrays: list[Any] = []
            map_leaves(lambda _, array: arrays.append(array), specs, function(*arguments))
            return arrays
        finally:
            gate.calls.pop()

    def stage(*tensors: Any) -> Any:
        with tf.control_dependencies([tf.Assert(gate.is_open, ["The program is exiting."])]):
            types = [spec.dtype for spec in flat_specs]
            results = iter(tf.nest.flatten(tf.numpy_function(call, tensors, types)))
        return map_leaves(lambda spec: tf.ensure_shape(next(results), spec.shape), specs)

    return traced(stage)
