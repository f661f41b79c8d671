"""Runs an NNX network as a Linen module, so that every algorithm takes either kind.

Not `nnx.bridge.ToLinen`, which keeps RNG keys and counters among the variables. Here the state
holds plain arrays under their attributes' names, and each call derives its keys from the step's.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jaxtyping import Array, PRNGKeyArray

from idag_jax.core import collectives

Shape = tuple[Any, tuple[tuple[int, ...], ...]]
"""One example's structure and its leaves' shapes, in a form that can be hashed."""
Mode = Callable[[Any, bool], dict[str, Any]]


def as_linen(backbone: Any, mode: Mode) -> nn.Module:
    """Wraps an NNX module, class or partial. `mode(model, train)` gives its call's keywords."""
    if isinstance(backbone, nnx.Module):
        snapshot = nnx.clone(backbone)

        def build(shape: Shape, key: PRNGKeyArray) -> nnx.Module:
            return nnx.clone(snapshot)
    else:
        _check_class(backbone)

        def build(shape: Shape, key: PRNGKeyArray) -> nnx.Module:
            return _with_arrays_as_data(backbone(jax.tree.unflatten(*shape), rngs=nnx.Rngs(key)))

    @functools.cache
    def outline(shape: Shape) -> tuple[Any, Any]:
        """Returns the model's graph and its state's shapes, and draws no weight."""
        return jax.eval_shape(lambda: nnx.split(build(shape, jax.random.key(0))))

    return _NnxBackbone(build, outline, mode)


def _check_class(backbone: Any) -> None:
    partial = functools.partial(backbone) if callable(backbone) else None
    kind: Any = partial and partial.func
    if isinstance(kind, type) and issubclass(kind, nn.Module):
        raise TypeError(f"A Linen backbone must be an instance: pass {kind.__name__}(...).")
    if not (partial and isinstance(kind, type) and issubclass(kind, nnx.Module)):
        given = getattr(kind, "__name__", type(backbone).__name__)
        raise TypeError(
            "The backbone must be a Flax module: a flax.linen.Module, a flax.nnx.Module, or a "
            f"subclass of flax.nnx.Module. Got {given}."
        )
    try:
        inspect.signature(kind.__init__).bind(None, *partial.args, (), rngs=0, **partial.keywords)
    except TypeError as error:
        raise TypeError(
            f"An NNX class is built as {kind.__name__}(input_shape, rngs=rngs), which fails: "
            f"{error}. Give its other arguments with functools.partial, or pass an instance."
        ) from None


def _with_arrays_as_data(model: nnx.Module) -> nnx.Module:
    """Marks bare arrays as data. Under `jit`, NNX would take them for static attributes."""
    for _, layer in list(nnx.iter_modules(model)):
        for name, value in list(vars(layer).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(layer, name, nnx.data(value))
    return model


def _collection(variable: Any) -> str:
    if isinstance(variable, nnx.Param):
        return "params"
    return "batch_stats" if isinstance(variable, nnx.BatchStat) else "variables"


def _arrays(variable: Any) -> Any:
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


@functools.cache
def _global_dropout(kind: Any, axis_name: str) -> type:
    """Makes a dropout subclass whose mask spans the devices. NNX cannot intercept a call."""

    def call(self: Any, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        return collectives.on_global_rows(
            lambda rows: kind.__call__(self, rows, *args, **kwargs), inputs, axis_name
        )

    return type(kind.__name__, (kind,), {"__call__": functools.wraps(kind.__call__)(call)})


def _span_devices(model: nnx.Module, axis_name: str) -> None:
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, nnx.BatchNorm) and layer.axis_name is None:
            layer.axis_name = axis_name
        if isinstance(layer, nnx.Dropout) and layer.rate and 0 not in layer.broadcast_dims:
            object.__setattr__(layer, "__class__", _global_dropout(type(layer), axis_name))


class _NnxBackbone(nn.Module, collectives.AxisAware):
    """Makes a new NNX object from Linen's variables for each call."""

    build: Callable[[Shape, PRNGKeyArray], nnx.Module]
    outline: Callable[[Shape], tuple[Any, Any]]
    mode: Mode
    axis_name: str | None = None

    def _store(self, model: nnx.Module, wanted: Callable[[tuple[str, ...]], bool]) -> None:
        """Copies variables from the model, by their place: `(collection, *attributes)`."""
        arrays = {}
        for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState))):
            if wanted(place := (_collection(variable), *map(str, path))):
                arrays[place] = jax.tree.map(_strong, _arrays(variable))
        for collection, attributes in traverse_util.unflatten_dict(arrays).items():
            for name, value in attributes.items():
                self.put_variable(collection, name, value)

    def _stored(self, path: tuple[Any, ...], variable: Any) -> Any:
        first, *rest = map(str, path)
        value: Any = self.get_variable(_collection(variable), first)
        return functools.reduce(lambda tree, name: tree[name], rest, value)

    def __call__(self, x: Any, train: bool) -> Array:
        shape = jax.tree.structure(x), tuple(leaf.shape[1:] for leaf in jax.tree.leaves(x))
        if self.is_initializing():
            self._store(self.build(shape, self.make_rng("params")), lambda place: True)
        key = self.make_rng("dropout") if train else jax.random.key(0)
        graph, outline = self.outline(shape)
        filled, changing = [], set()
        for index, (path, like) in enumerate(nnx.to_flat_state(outline), 1):
            if isinstance(like, nnx.RngKey):
                value = jax.random.split(jax.random.fold_in(key, index), _arrays(like).shape)
            elif isinstance(like, nnx.RngCount):
                value = jnp.zeros_like(_arrays(like))
            else:
                value = jax.tree.map(jnp.asarray, self._stored(path, like))
                if not isinstance(like, nnx.Param) and self.is_mutable_collection(
                    _collection(like)
                ):
                    changing.add((_collection(like), *map(str, path)))
            filled.append(
                (path, jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(value)))
            )

        model = nnx.merge(graph, nnx.from_flat_state(filled))
        (model.train if train else model.eval)()
        if self.axis_name:
            _span_devices(model, self.axis_name)
        keywords = self.mode(model, train)
        if "rngs" in inspect.signature(model.__call__).parameters:
            keywords["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        features = model(x, **keywords)
        if train:
            self._store(model, changing.__contains__)
        return features


def _strong(value: Any) -> Array:
    """Copies a value with a fixed type. A Python number's would change in a step, and retrace."""
    return jnp.array(value, jnp.result_type(value))
