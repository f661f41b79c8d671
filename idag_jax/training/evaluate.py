"""Outputs and scores for held-out data, with every example counted once."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from flax.errors import FlaxError
from numpy.typing import NDArray

from idag_jax.core.batches import check_labels
from idag_jax.core.contract import Batch, Inputs, Predictor, State
from idag_jax.training import hosts
from idag_jax.training.loaders import as_arrays, as_batch, iterate
from idag_jax.training.pixels import as_floats
from idag_jax.training.regrouping import has_domain_axis
from idag_jax.training.scores import scores
from idag_jax.training.sharding import Layout


def _computed(function: Callable[[Any], Any], inputs: Iterable[Any], threads: int) -> list[Any]:
    """Maps `function` over the inputs, with only a few calls in flight.

    That bounds the memory, and lets reading overlap with computing.
    """
    outputs: list[Any] = []
    if threads == 1:
        for x in inputs:
            outputs.append(function(x))
            jax.block_until_ready(outputs[-2:-1])
        return outputs
    with ThreadPoolExecutor(threads) as pool:
        for x in inputs:
            outputs.append(pool.submit(lambda x: jax.block_until_ready(function(x)), x))
            wait(outputs[-1 - threads : -threads])
    return [future.result() for future in outputs]


def _padded(x: Inputs, size: int) -> Inputs:
    """Pads to `size` rows with the last one. Zeros could be invalid, as an empty mask is."""
    return jax.tree.map(
        lambda leaf: np.pad(leaf, [(0, size - len(leaf))] + [(0, 0)] * (leaf.ndim - 1), "edge"), x
    )


def predict_all(
    predict: Callable[[Any, Any], Any],
    state: Any,
    inputs: Iterable[Any],
    devices: Sequence[Any] | None = None,
    least_rows: int = 1,
    pixels: bool = False,
    threads: int = 1,
) -> NDArray[np.floating]:
    """Applies ``predict(state, x)`` to a stream of inputs, and joins the outputs.

    Each is an array or a tensor, [rows, ...], or a pytree of them.
    Short arrays are padded to the longest so far, so that a last, smaller one compiles nothing.
    With `pixels`, uint8 arrays are scaled to [0, 1] once they are on the device.
    With several `threads`, that many arrays are under way at once.
    Under `jax.distributed` each process gives its own inputs, and gets everyone's outputs.
    """
    layout = Layout(devices).local()
    predict, state = jax.jit(predict), layout.replicate(state)
    lengths: list[int] = []

    def sent() -> Iterator[Any]:
        size, count = 0, len(layout.local_devices)
        for x in map(as_arrays, inputs):
            if not (rows := len(jax.tree.leaves(x)[0])):
                continue
            size = max(size, -(-max(rows, least_rows) // count) * count)
            lengths.append(rows)
            placed = layout.shard(_padded(x, size))
            yield as_floats(placed) if pixels and getattr(x, "dtype", None) == np.uint8 else placed

    outputs = _computed(functools.partial(predict, state), sent(), threads)
    pairs = zip(outputs, lengths, strict=True)
    return hosts.concatenate([np.asarray(values)[:rows] for values, rows in pairs])


def _takes(algorithm: Predictor, state: State, x: Inputs) -> bool:
    """Tests whether the model can predict on inputs of this shape."""
    try:
        jax.eval_shape(algorithm.predict, state, x)
    except (TypeError, ValueError, FlaxError):
        return False
    return True


def _real_rows(algorithm: Predictor, state: State, batch: Batch) -> tuple[Inputs, NDArray[Any]]:
    """Returns the inputs and labels of the rows that are not masked, with no domain axis."""
    if absent := [name for name in ("x", "y") if name not in batch]:
        raise ValueError(f"A batch to evaluate needs {absent[0]!r}, but has {sorted(batch)}.")
    x, y = jax.tree.map(np.asarray, batch["x"]), np.asarray(batch["y"])
    # Labels of [rows, 1] may be a column, or those of one domain. Only the model can tell.
    grouped = has_domain_axis(batch) and (y.shape[1] > 1 or not _takes(algorithm, state, x))
    rows = y.shape[: 1 + grouped]
    if y.size != math.prod(rows) or any(len(leaf) != len(y) for leaf in jax.tree.leaves(x)):
        raise ValueError(
            "y must hold one label for each row of x, as [rows] or [batch, domain], but x is "
            f"{jax.tree.map(np.shape, x)} and y is {y.shape}."
        )
    kept = np.asarray(batch["mask"], bool).reshape(rows) if "mask" in batch else np.ones(rows, bool)
    return jax.tree.map(lambda leaf: leaf[kept], x), y.reshape(rows)[kept]


def evaluate(
    algorithm: Predictor,
    state: State,
    batches: Iterable[Any],
    *,
    devices: Sequence[Any] | None = None,
) -> dict[str, float]:
    """Scores a model on held-out data, and counts every example once.

    Under `jax.distributed` each process gives its own batches, and gets the scores of all.

    Args:
        algorithm: The `Algorithm` or the `Solver` that fitted the state.
        state: The state to predict with, such as `FitResult.selected`.
        batches: An iterable that ends, such as a `tf.data.Dataset`, a PyTorch `DataLoader` or
            Grain's. A batch is a dict, `(x, y)` or `(x, y, domain)`. `x` is [rows, ...], or a
            pytree of such arrays, and `y` and an optional `mask` are [rows]. They may also be
            [batch, domain, ...]. All domains are scored together.
        devices: The devices to use, if not all.

    Returns:
        A dictionary with `examples`, `loss` and the task's scores. For classification those are
        `accuracy`, `majority_rate`, `balanced_accuracy`, `worst_group_accuracy` (the lowest recall
        of a class), `auc` and `calibration_error`. For regression they are `rmse`, `mae` and `r2`.

    Example:
        >>> algorithm = idag_jax.erm(idag_jax.backbones.MLP(()), task=idag_jax.Classification(2))
        >>> state = algorithm.init(jax.random.key(0), batch)
        >>> first_domain = {"x": batch["x"][:, 0], "y": batch["y"][:, 0]}
        >>> idag_jax.evaluate(algorithm, state, [first_domain])["examples"]
        8
        >>> idag_jax.evaluate(algorithm, state, [batch])["examples"]
        16
    """
    labels = []

    def inputs() -> Iterable[Any]:
        for batch in map(as_batch, iterate(batches)):
            x, y = _real_rows(algorithm, state, batch)
            labels.append(y)
            yield x

    outputs = predict_all(algorithm.predict, state, inputs(), devices)
    y = check_labels(algorithm.task, {"y": hosts.concatenate(labels)})["y"]
    return scores(algorithm.task, outputs, y)
