"""Traces a model once for any number of rows."""

from collections.abc import Callable
from typing import Any

import jax


def for_any_rows(function: Callable[[Any], Any], example: Any) -> tuple[Any, Any]:
    """Returns the jitted function, and an abstract batch of any number of rows like `example`."""
    rows = jax.export.symbolic_shape("rows")
    argument = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((*rows, *leaf.shape), jax.typeof(leaf).dtype), example
    )
    batched = jax.jit(lambda x: function(x))
    try:
        batched.trace(argument)
    except (TypeError, jax.errors.InconclusiveDimensionOperation):
        # A plug-in needs a concrete size, as in `len(x)`. Rows are independent, so `vmap` serves.
        def one_row(row: Any) -> Any:
            return function(jax.tree.map(lambda leaf: leaf[None], row))[0]

        return jax.jit(jax.vmap(one_row)), argument
    return batched, argument
