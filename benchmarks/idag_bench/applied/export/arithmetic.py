"""ONNX for the JAX primitives that compute: elementwise functions, reductions and products.

A rule takes the graph `g`, the jaxpr's equation `e` and the inputs, and returns the result.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from idag_bench.applied.export.graph import GraphBuilder, Value, integers, unsupported

Rule = Callable[..., Value]


def _dtype(equation: Any) -> Any:
    return equation.outvars[0].aval.dtype


def _scalar(equation: Any, value: float) -> Value:
    """Returns a scalar constant with the dtype of the equation's first input."""
    return np.array(value, equation.invars[0].aval.dtype)


def _operator(kind: str) -> Rule:
    return lambda g, e, *inputs: g.op(kind, *inputs)


def _logical(kind: str) -> Rule:
    def rule(g: GraphBuilder, e: Any, *inputs: Value) -> Value:
        if _dtype(e) != np.bool_:
            raise unsupported(f"the JAX operation {e.primitive.name!r} on integers")
        return g.op(kind, *inputs)

    return rule


def where(g: GraphBuilder, dtype: Any, condition: Value, yes: Value, no: Value) -> Value:
    """Adds a `Where`. For booleans, which runtimes' `Where` lacks, it uses `And` and `Or`."""
    if dtype != np.bool_:
        return g.op("Where", condition, yes, no)
    return g.op("Or", g.op("And", condition, yes), g.op("And", g.op("Not", condition), no))


def _select(g: GraphBuilder, e: Any, which: Value, result: Value, *cases: Value) -> Value:
    is_boolean = e.invars[0].aval.dtype == np.bool_
    for number, case in enumerate(cases, 1):
        chosen = which if is_boolean else g.op("Equal", which, _scalar(e, number))
        result = where(g, _dtype(e), chosen, case, result)
    return result


def _integer_pow(g: GraphBuilder, e: Any, x: Value) -> Value:
    power = e.params["y"]
    if not power:
        return g.op("Expand", _scalar(e, 1), g.op("Shape", x))
    product = functools.reduce(functools.partial(g.op, "Mul"), [x] * abs(power))
    return product if power > 0 else g.op("Reciprocal", product)


def _log1p(g: GraphBuilder, e: Any, x: Value) -> Value:
    """Computes `log(1 + x)` in float64, so that a small `x` keeps its precision."""
    return g.cast(g.op("Log", g.op("Add", g.cast(x, np.float64), np.float64(1))), _dtype(e))


def _expm1(g: GraphBuilder, e: Any, x: Value) -> Value:
    return g.cast(g.op("Sub", g.op("Exp", g.cast(x, np.float64)), np.float64(1)), _dtype(e))


def _round(g: GraphBuilder, e: Any, x: Value) -> Value:
    if e.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        raise unsupported("rounding away from zero")
    return g.op("Round", x)


def _reduction(kind: str) -> Rule:
    def rule(g: GraphBuilder, e: Any, x: Value) -> Value:
        if not (axes := [int(axis) for axis in e.params["axes"]]):
            return x
        if kind == "ReduceSum":
            return g.op(kind, x, integers(axes), keepdims=0)
        if _dtype(e) == np.bool_:
            return g.cast(g.op(kind, g.cast(x, np.int32), axes=axes, keepdims=0), bool)
        return g.op(kind, x, axes=axes, keepdims=0)

    return rule


def _arg_reduction(kind: str) -> Rule:
    def rule(g: GraphBuilder, e: Any, x: Value) -> Value:
        x = g.cast(x, np.int32) if e.invars[0].aval.dtype == np.bool_ else x
        return g.cast(g.op(kind, x, axis=e.params["axes"][0], keepdims=0), _dtype(e))

    return rule


def _dot_general(g: GraphBuilder, e: Any, left: Value, right: Value) -> Value:
    """Arranges the sides as [*batch, free, summed] and [*batch, summed, free] for `MatMul`."""
    summed, batch = e.params["dimension_numbers"]
    sides = []
    for side, x in enumerate((left, right)):
        aval = e.invars[side].aval
        free = [axis for axis in range(aval.ndim) if axis not in (*summed[side], *batch[side])]
        last = [summed[side], free] if side else [free, summed[side]]
        groups = [*([axis] for axis in batch[side]), *last]
        x = x if aval.dtype == _dtype(e) else g.cast(x, _dtype(e))
        x = g.transpose(x, itertools.chain(*groups))
        if any(len(group) != 1 for group in groups):
            x = g.reshape(x, [math.prod(aval.shape[axis] for axis in group) for group in groups])
        sides.append(x)
    return g.reshape(g.op("MatMul", *sides), e.outvars[0].aval.shape)


def _convolution(g: GraphBuilder, e: Any, x: Value, kernel: Value) -> Value:
    p = e.params
    if set(p["lhs_dilation"]) != {1} or p["batch_group_count"] != 1 or np.min(p["padding"]) < 0:
        raise unsupported("a transposed or cropping 'conv_general_dilated'")
    x_order, kernel_order, result_order = p["dimension_numbers"]
    result = g.op(
        "Conv",
        g.transpose(x, x_order),
        g.transpose(kernel, kernel_order),
        strides=p["window_strides"],
        pads=np.transpose(p["padding"]).ravel().tolist(),
        dilations=p["rhs_dilation"],
        group=p["feature_group_count"],
    )
    return g.transpose(result, np.argsort(result_order))


def _pooling(kind: str, identity: float) -> Rule:
    """Returns a pooling rule, which combines one strided slice for each offset in the window."""

    def rule(g: GraphBuilder, e: Any, x: Value) -> Value:
        p, shape = e.params, e.outvars[0].aval.shape
        if {*p["base_dilation"], *p["window_dilation"]} != {1}:
            raise unsupported(f"a dilated {e.primitive.name!r}")
        x = g.op("Pad", x, integers(np.transpose(p["padding"]).ravel()), _scalar(e, identity))
        steps, parts = p["window_strides"], []
        for starts in np.ndindex(*p["window_dimensions"]):
            limits = [low + n * step for low, n, step in zip(starts, shape, steps, strict=True)]
            parts.append(g.slice(x, starts, limits, steps))
        return g.op(kind, *parts)

    return rule


_SAME_NAME = "abs add atan ceil cos div erf exp floor max min mul neg sign sin sqrt sub tan tanh"

RULES: dict[str, Rule] = {
    **{name: _operator(name.title()) for name in _SAME_NAME.split()},
    **{name: _logical(name.title()) for name in ("and", "or", "xor", "not")},
    "add_any": _operator("Add"),
    "logistic": _operator("Sigmoid"),
    "pow": _operator("Pow"),
    "eq": _operator("Equal"),
    "lt": _operator("Less"),
    "le": _operator("LessOrEqual"),
    "gt": _operator("Greater"),
    "ge": _operator("GreaterOrEqual"),
    "ne": lambda g, e, x, y: g.op("Not", g.op("Equal", x, y)),
    "is_finite": lambda g, e, x: g.op("Less", g.op("Abs", x), _scalar(e, np.inf)),
    "rem": lambda g, e, x, y: g.op("Mod", x, y, fmod=1),
    "square": lambda g, e, x: g.op("Mul", x, x),
    "rsqrt": lambda g, e, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "erfc": lambda g, e, x: g.op("Sub", _scalar(e, 1), g.op("Erf", x)),
    "clamp": lambda g, e, low, x, high: g.op("Min", g.op("Max", x, low), high),
    "convert_element_type": lambda g, e, x: g.cast(x, _dtype(e)),
    "integer_pow": _integer_pow,
    "log": _operator("Log"),
    "log1p": _log1p,
    "expm1": _expm1,
    "round": _round,
    "select_n": _select,
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_prod": _reduction("ReduceProd"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "reduce_and": _reduction("ReduceMin"),
    "argmax": _arg_reduction("ArgMax"),
    "argmin": _arg_reduction("ArgMin"),
    "cumsum": lambda g, e, x: g.op(
        "CumSum", x, integers(e.params["axis"]), reverse=int(e.params["reverse"])
    ),
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _pooling("Sum", 0),
    "reduce_window_max": _pooling("Max", -np.inf),
    "reduce_window_min": _pooling("Min", np.inf),
}
