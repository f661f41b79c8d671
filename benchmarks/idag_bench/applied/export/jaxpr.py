"""Translates a JAX function to ONNX. What does not depend on its input becomes a constant.

Not jax2onnx: 0.17.1 needs Orbax below 0.11.37, and fails on iDAG's `fori_loop(unroll=...)`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from idag_bench.applied.export import arithmetic, indexing
from idag_bench.applied.export.graph import GraphBuilder, Value, is_static, unsupported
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
    g: GraphBuilder, function: Callable[[Any], Any], x: Value, shape: Sequence[int]
) -> Value:
    """Adds `function(x)` to the graph, for a float32 `x` of [rows, *shape]."""
    jitted, argument = for_any_rows(function, np.zeros(shape, np.float32))
    g.set_row_count(argument.shape[0], x)
    (result,) = _call(g, jitted.trace(argument).jaxpr, [x])
    return result


def _live_equations(jaxpr: Any) -> list[Any]:
    """Returns the equations that the jaxpr's results depend on, in order."""
    live, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if live.intersection(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _call(g: GraphBuilder, called: Any, arguments: Sequence[Value]) -> list[Value]:
    """Adds the equations of a jaxpr, open or closed, to the graph and returns its results."""
    jaxpr, constants = getattr(called, "jaxpr", called), getattr(called, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in _live_equations(jaxpr):
        results = _apply(g, equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply(g: GraphBuilder, equation: Any, inputs: list[Value]) -> Sequence[Value]:
    """Translates one equation, or evaluates it now if all its inputs are constants."""
    primitive, name = equation.primitive, equation.primitive.name
    if name in _CALLS:
        return _call(g, equation.params[_CALLS[name]], inputs)
    has_constant_inputs = not any(isinstance(value, str) for value in inputs)
    has_static_shapes = all(is_static(result.aval.shape) for result in equation.outvars)
    if has_constant_inputs and has_static_shapes and name != "dim_as_value":
        results = primitive.bind(*inputs, **equation.params)
    elif name in _RULES:
        results = _RULES[name](g, equation, *inputs)
    else:
        raise unsupported(f"the JAX operation {name!r}")
    return results if primitive.multiple_results else [results]
