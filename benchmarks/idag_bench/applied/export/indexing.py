"""ONNX for the JAX primitives that only move values: reshaping, slicing, joining and gathering."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from idag_bench.applied.export.arithmetic import Rule, where
from idag_bench.applied.export.graph import GraphBuilder, Value, integers, unsupported


def _shape(equation: Any) -> tuple[Any, ...]:
    return equation.outvars[0].aval.shape


def _reshape(g: GraphBuilder, e: Any, x: Value) -> Value:
    return g.reshape(g.transpose(x, e.params["dimensions"] or ()), _shape(e))


def _broadcast(g: GraphBuilder, e: Any, x: Value) -> Value:
    sizes = dict(zip(e.params["broadcast_dimensions"], e.invars[0].aval.shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(_shape(e))))
    x = g.reshape(x, aligned)
    return x if aligned == _shape(e) else g.op("Expand", x, g.sizes(_shape(e)))


def _positions(g: GraphBuilder, shape: Sequence[Any], axis: int) -> Value:
    """Returns 0, 1, 2, ... along one axis of `shape`. The other axes have length 1."""
    positions = g.op("Range", integers(0), g.size(shape[axis]), integers(1))
    return g.reshape(positions, [size if i == axis else 1 for i, size in enumerate(shape)])


def _iota(g: GraphBuilder, e: Any) -> Value:
    positions = g.cast(_positions(g, _shape(e), e.params["dimension"]), e.params["dtype"])
    return g.op("Expand", positions, g.sizes(_shape(e)))


def _split(g: GraphBuilder, e: Any, x: Value) -> list[Value]:
    axis, edges = integers([e.params["axis"]]), [0, *itertools.accumulate(e.params["sizes"])]
    return [
        g.op("Slice", x, g.sizes([start]), g.sizes([limit]), axis)
        for start, limit in itertools.pairwise(edges)
    ]


def _stack(g: GraphBuilder, e: Any, *parts: Value) -> Value:
    axis = e.params["axis"]
    return g.op("Concat", *(g.op("Unsqueeze", x, integers([axis])) for x in parts), axis=axis)


def _unstack(g: GraphBuilder, e: Any, x: Value) -> list[Value]:
    return [g.op("Gather", x, integers(i), axis=e.params["axis"]) for i in range(len(e.outvars))]


def _reverse(g: GraphBuilder, e: Any, x: Value) -> Value:
    axes = integers(e.params["dimensions"])
    last, before_first = np.full_like(axes, -1), np.full_like(axes, np.iinfo(np.int64).min)
    return g.op("Slice", x, last, before_first, axes, last)


def _pad(g: GraphBuilder, e: Any, x: Value, value: Value) -> Value:
    before, after, interior = zip(*e.params["padding_config"], strict=True)
    if any(interior):
        raise unsupported("a 'pad' between elements")
    return g.op("Pad", x, g.sizes(before + after), value)


def _dynamic_slice(g: GraphBuilder, e: Any, x: Value, *starts: Value) -> Value:
    for axis, (length, size) in enumerate(zip(e.invars[0].aval.shape, _shape(e), strict=True)):
        if length != size:
            start = g.op("Clip", g.cast(starts[axis], np.int64), integers(0), g.size(length - size))
            limits = g.reshape(start, [1]), g.op("Add", start, g.sizes([size]))
            x = g.op("Slice", x, *limits, integers([axis]))
    return x


def _gather(g: GraphBuilder, e: Any, x: Value, indices: Value) -> Value:
    """Translates `gather`: flattens the indexed and batched axes into one, and gathers along it.

    With a symbolic row count, JAX writes plain slices as gathers too.
    """
    dims, sizes = e.params["dimension_numbers"], e.params["slice_sizes"]
    shape, index_shape = e.invars[0].aval.shape, e.invars[1].aval.shape[:-1]
    merged = [*dims.operand_batching_dims, *dims.start_index_map]
    kept = [axis for axis in range(len(shape)) if axis not in merged]
    dropped = *dims.operand_batching_dims, *dims.collapsed_slice_dims
    spanned = [axis for axis in merged if axis not in dropped]
    window = [axis for axis in merged + kept if axis not in dropped]
    if any(sizes[axis] != shape[axis] for axis in kept):
        limits = [sizes[axis] if axis in kept else size for axis, size in enumerate(shape)]
        x = g.slice(x, [0] * len(shape), limits)

    grid, in_bounds = [*index_shape, *(sizes[axis] for axis in spanned)], []
    positions = [_positions(g, grid, axis) for axis in dims.start_indices_batching_dims]
    aligned = [*index_shape, *[1] * len(spanned), len(dims.start_index_map)]
    indices = g.reshape(g.cast(indices, np.int64), aligned)
    for part, axis in enumerate(dims.start_index_map):
        requested = g.op("Gather", indices, integers(part), axis=len(grid))
        last = g.op("Sub", g.size(shape[axis]), g.size(sizes[axis]))
        start = g.op("Clip", requested, integers(0), last)
        if e.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            in_bounds.append(g.op("Equal", requested, start))
        if axis in spanned:
            start = g.op("Add", start, _positions(g, grid, len(index_shape) + spanned.index(axis)))
        positions.append(start)
    flat = positions[0]
    for axis, position in zip(merged[1:], positions[1:], strict=True):
        flat = g.op("Add", g.op("Mul", flat, g.size(shape[axis])), position)

    rest = [sizes[axis] for axis in window[len(spanned) :]]
    x = g.reshape(g.transpose(x, merged + kept), [math.prod(shape[a] for a in merged), *rest])
    result = g.op("Gather", x, flat)
    if in_bounds:
        dtype = e.outvars[0].aval.dtype
        valid = functools.reduce(functools.partial(g.op, "And"), in_bounds)
        valid = g.reshape(valid, [*index_shape, *[1] * len(window)])
        result = where(g, dtype, valid, result, np.array(e.params["fill_value"], dtype))
    others = [axis for axis in range(len(_shape(e))) if axis not in dims.offset_dims]
    output_axis = dict(zip(sorted(window), dims.offset_dims, strict=True))
    return g.transpose(result, np.argsort([*others, *(output_axis[axis] for axis in window)]))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda g, e, x: x),
    "optimization_barrier": lambda g, e, *inputs: inputs,
    "dim_as_value": lambda g, e: g.cast(g.size(e.params["dim"]), e.outvars[0].aval.dtype),
    "reshape": _reshape,
    "squeeze": lambda g, e, x: g.reshape(x, _shape(e)),
    "transpose": lambda g, e, x: g.transpose(x, e.params["permutation"]),
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "tile": lambda g, e, x: g.op("Tile", x, g.sizes(e.params["reps"])),
    "concatenate": lambda g, e, *parts: g.op("Concat", *parts, axis=e.params["dimension"]),
    "stack": _stack,
    "unstack": _unstack,
    "split": _split,
    "slice": lambda g, e, x: g.slice(
        x, e.params["start_indices"], e.params["limit_indices"], e.params["strides"]
    ),
    "dynamic_slice": _dynamic_slice,
    "rev": _reverse,
    "pad": _pad,
    "gather": _gather,
}
