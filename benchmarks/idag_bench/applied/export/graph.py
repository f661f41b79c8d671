"""Builds an ONNX graph, one node at a time."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from idag_data.errors import InputError

Value = Any
"""A tensor's name in the graph, or a constant array."""

_OPSETS = {"": 15, "ai.onnx.ml": 2}
_IR_VERSION = 8


def unsupported(what: str) -> InputError:
    """Returns the error for an operation that has no translation to ONNX."""
    return InputError(
        f"This model uses {what}, which cannot be written as ONNX. "
        "Export it with jax.export instead: --out FILE.jax."
    )


def _runtime_dtype(dtype: Any) -> np.dtype[Any]:
    """Returns the dtype, or float32 in place of half precision, which runtimes lack on a CPU."""
    dtype = np.dtype(dtype)
    return np.dtype("f") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _type_id(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(_runtime_dtype(dtype))


def integers(values: Iterable[int] | int) -> Value:
    """Returns an int64 constant, which is how ONNX takes axes, shapes and indices."""
    return np.array(values if isinstance(values, int) else list(values), np.int64)


class GraphBuilder:
    """Collects the nodes, constants, inputs and outputs of an ONNX graph.

    A size in a shape is a number, or one of JAX's symbolic expressions in the number of rows.
    """

    def __init__(self, input_names: Iterable[str]) -> None:
        self._names, self._counter = set(input_names), itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._sizes: dict[tuple[Any, ...], Value] = {}
        self._rows: tuple[Any, Value] = None, None

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _name(self, value: Value) -> str:
        """Returns a value's name. A constant is added to the graph at its first use."""
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(_runtime_dtype(array.dtype))
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        key = array.dtype, array.shape, hashlib.sha256(content).digest()
        if key not in self._constants:
            name = self._unique(f"constant{next(self._counter)}")
            self._constants[key] = numpy_helper.from_array(array, name)
        return self._constants[key].name

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        """Adds a node, and returns the name of its result."""
        result = self._unique(f"{kind}{next(self._counter)}")
        names = [self._name(value) for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [result], **attributes))
        return result

    def input(self, name: str, dtype: Any) -> str:
        """Adds an input of shape [rows], and returns its name."""
        self._inputs.append(helper.make_tensor_value_info(name, _type_id(dtype), ["rows"]))
        return name

    def output(self, name: str, value: Value, dtype: Any, *shape: int) -> str:
        """Adds an output, and returns its name, with underscores added if an input has it."""
        name = self._unique(name)
        self._nodes.append(helper.make_node("Identity", [self._name(value)], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _type_id(dtype), ["rows", *shape]))
        return name

    def set_row_count(self, symbol: Any, x: Value) -> None:
        """Binds JAX's symbolic size `symbol` to the length of `x` at run time."""
        self._rows = symbol, self.op("Shape", x, end=1)

    def sizes(self, shape: Sequence[Any]) -> Value:
        """Returns a shape as an int64 vector. A symbolic size must be `a * rows + b`."""
        if is_static(shape):
            return integers(shape)
        if (key := tuple(shape)) not in self._sizes:
            symbol, rows = self._rows
            pairs = [(0, size) if is_static([size]) else divmod(size, symbol) for size in shape]
            factors, offsets = zip(*pairs, strict=True)
            if not is_static(factors + offsets):
                raise unsupported(f"an array of shape {key}")
            scaled = self.op("Mul", rows, integers(factors))
            self._sizes[key] = self.op("Add", scaled, integers(offsets))
        return self._sizes[key]

    def size(self, size: Any) -> Value:
        """Returns one size as an int64 scalar."""
        return integers(int(size)) if is_static([size]) else self.reshape(self.sizes([size]), ())

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.op("Cast", x, to=_type_id(dtype))

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        static = [size if is_static([size]) else -1 for size in shape]
        can_infer = static.count(-1) == 1 and 0 not in static
        target = self.sizes(static if can_infer else shape)
        return self.op("Reshape", x, target, allowzero=int(0 in static))

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = [int(axis) for axis in order]
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def slice(self, x: Value, starts: Any, limits: Any, steps: Any = None) -> Value:
        """Slices the first `len(starts)` axes."""
        axes, steps = integers(range(len(starts))), integers(steps or [1] * len(starts))
        return self.op("Slice", x, self.sizes(starts), self.sizes(limits), axes, steps)

    def model(self, metadata: dict[str, str]) -> onnx.ModelProto:
        """Returns the finished model."""
        graph = helper.make_graph(
            self._nodes, "model", self._inputs, self._outputs, list(self._constants.values())
        )
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="idag-jax"
        )
        helper.set_model_props(model, metadata)
        return model


def is_static(shape: Iterable[Any]) -> bool:
    """Returns whether the shape is independent of the number of rows."""
    return all(isinstance(size, int | np.integer) for size in shape)
