"""Lets a function written for one device run on a mesh with explicit axes.

On such a mesh, which `jax.make_mesh` builds by default, JAX asks every product between two examples
how its result is to be split. Inside these wrappers the compiler decides, as on automatic axes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from idag_jax.core.contract import Algorithm, Predictor

P = ParamSpec("P")
T = TypeVar("T")
Model = TypeVar("Model", bound=Predictor)


def _spec(leaf: Any) -> PartitionSpec:
    return jax.typeof(leaf).sharding.spec


def _explicit_mesh(leaves: list[Any]) -> AbstractMesh | None:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves if isinstance(leaf, jax.Array))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def replicated(*_: Any) -> Any:
    """Gives the partitioning of results that are whole on every device."""
    return PartitionSpec()


def like_state(state: Any, *_: Any) -> Any:
    """Gives the partitioning of a state that is split as the given one is."""
    return jax.tree.map(_spec, state)


def like_state_with_metrics(state: Any, *_: Any) -> Any:
    return like_state(state), PartitionSpec()


def like_rows(state: Any, x: Any) -> Any:
    """Gives the partitioning of a result whose rows are on the same devices as those of x."""
    return PartitionSpec(*tuple(_spec(jax.tree.leaves(x)[0]))[:1])


def on_any_mesh(
    function: Callable[P, T], results: Callable[..., Any] = replicated
) -> Callable[P, T]:
    """Wraps `function`. `results` maps its positional arguments to the results' partitioning."""

    # Outside a traced function, JAX would need the mesh's devices as well.
    @functools.partial(jax.jit, static_argnums=(0, 1, 2), keep_unused=True)
    def automatic(mesh: AbstractMesh, structure: Any, constants: Any, arrays: list[Any]) -> T:
        def arguments(given: Any) -> Any:
            pairs = zip(constants, given, strict=True)
            return jax.tree.unflatten(structure, [c if a is None else a for c, a in pairs])

        def call(*given: Any) -> T:
            args, kwargs = arguments(given)
            return function(*args, **kwargs)

        with jax.sharding.use_abstract_mesh(mesh):
            specs = results(*arguments(arrays)[0])
            return jax.sharding.auto_axes(call, out_sharding=specs)(*arrays)

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        if (mesh := _explicit_mesh(leaves)) is None:
            return function(*args, **kwargs)
        constants = tuple(leaf if isinstance(leaf, str) else None for leaf in leaves)
        arrays = [None if isinstance(leaf, str) else leaf for leaf in leaves]
        return automatic(mesh, structure, constants, arrays)

    return wrapped


def for_any_mesh(model: Model) -> Model:
    """Wraps each of a model's functions that sees a batch, or a state that may be split."""
    results = {
        "init": replicated,
        "step": like_state_with_metrics,
        "predict": like_rows,
        "features": like_rows,
        "children": like_rows,
        "outer": like_state,
        "adapt": like_state,
    }
    functions = {name: getattr(model, name, None) for name in results}
    wrapped: Any = {name: on_any_mesh(f, results[name]) for name, f in functions.items() if f}
    if isinstance(model, Algorithm) and model.refitting:
        summarize = on_any_mesh(model.refitting.summarize)
        wrapped["refitting"] = dataclasses.replace(model.refitting, summarize=summarize)
    return dataclasses.replace(model, **wrapped)
