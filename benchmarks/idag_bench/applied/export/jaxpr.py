"""Translates a JAX function to ONNX. What does not depend on its input becomes a constant."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from idag_bench.applied.export import arithmetic, indexing
from idag_bench.applied.export.graph import Graph, Value, is_fixed, untranslatable
from idag_bench.applied.export.tracing import for_any_rows

_RULES = arithmetic.RULES | indexing.RULES
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""The primitives that only call a function, and the parameter that holds it."""


def translate(
    graph: Graph, function: Callable[[Any], Any], x: Value, shape: Sequence[int]
) -> Value:
    """Adds `function(x)` to the graph, for a float32 `x` of [rows, *shape]."""
    jitted, argument = for_any_rows(function, np.zeros(shape, np.float32))
    graph.count_rows(argument.shape[0], x)
    (result,) = _call(graph, jitted.trace(argument).jaxpr, [x])
    return result


def _needed(jaxpr: Any) -> list[Any]:
    """The equations that the results depend on."""
    wanted, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _call(graph: Graph, called: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr, constants = getattr(called, "jaxpr", called), getattr(called, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in _needed(jaxpr):
        results = _apply(graph, equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply(graph: Graph, equation: Any, inputs: list[Value]) -> Sequence[Value]:
    primitive, name = equation.primitive, equation.primitive.name
    if name in _CALLS:
        return _call(graph, equation.params[_CALLS[name]], inputs)
    if (
        not any(isinstance(each, str) for each in inputs)
        and all(is_fixed(each.aval.shape) for each in equation.outvars)
        and name != "dim_as_value"
    ):
        results = primitive.bind(*inputs, **equation.params)
    elif name in _RULES:
        results = _RULES[name](graph, equation, *inputs)
    else:
        raise untranslatable(f"the JAX operation {name!r}")
    return results if primitive.multiple_results else [results]
