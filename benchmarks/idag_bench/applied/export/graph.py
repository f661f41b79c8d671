"""Collects the nodes and constants of an ONNX graph."""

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


def untranslatable(what: str) -> InputError:
    return InputError(
        f"This model uses {what}, which cannot be written as ONNX. "
        "Export it with jax.export instead: --out FILE.jax."
    )


def widened(dtype: Any) -> np.dtype[Any]:
    """Replaces half precision, which runtimes lack on a CPU, by float32."""
    dtype = np.dtype(dtype)
    return np.dtype("f") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def integers(values: Iterable[int] | int) -> Value:
    return np.array(values if isinstance(values, int) else list(values), np.int64)


class Graph:
    """An ONNX graph under construction. A shape's entries are numbers or JAX's symbolic sizes."""

    def __init__(self, input_names: Iterable[str]) -> None:
        self._taken, self._numbers = set(input_names), itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._sizes: dict[tuple[Any, ...], Value] = {}
        self._rows: tuple[Any, Value] = None, None

    def _unique(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(widened(array.dtype))
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        key = array.dtype, array.shape, hashlib.sha256(content).digest()
        if key not in self._constants:
            name = self._unique(f"constant{next(self._numbers)}")
            self._constants[key] = numpy_helper.from_array(array, name)
        return self._constants[key].name

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        """Adds a node, and returns the name of its result."""
        result = self._unique(f"{kind}{next(self._numbers)}")
        self._nodes.append(
            helper.make_node(kind, [*map(self._name, inputs)], [result], **attributes)
        )
        return result

    def input(self, name: str, dtype: Any) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, _element(dtype), ["rows"]))
        return name

    def output(self, name: str, value: Value, dtype: Any, *shape: int) -> str:
        """Returns the output's name, which gains underscores if an input has it."""
        name = self._unique(name)
        self._nodes.append(helper.make_node("Identity", [self._name(value)], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _element(dtype), ["rows", *shape]))
        return name

    def count_rows(self, symbol: Any, x: Value) -> None:
        """Says that JAX's `symbol` is the length of `x`."""
        self._rows = symbol, self.op("Shape", x, end=1)

    def sizes(self, shape: Sequence[Any]) -> Value:
        """Returns a shape as a vector, computed from the number of rows if need be."""
        if is_fixed(shape):
            return integers(shape)
        if (key := tuple(shape)) not in self._sizes:
            symbol, rows = self._rows
            pairs = [(0, size) if is_fixed([size]) else divmod(size, symbol) for size in shape]
            factors, rest = zip(*pairs, strict=True)
            if not is_fixed(factors + rest):
                raise untranslatable(f"an array of shape {key}")
            self._sizes[key] = self.op(
                "Add", self.op("Mul", rows, integers(factors)), integers(rest)
            )
        return self._sizes[key]

    def size(self, size: Any) -> Value:
        return integers(int(size)) if is_fixed([size]) else self.reshape(self.sizes([size]), ())

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.op("Cast", x, to=_element(dtype))

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        plain = [size if is_fixed([size]) else -1 for size in shape]
        inferable = plain.count(-1) == 1 and 0 not in plain
        return self.op(
            "Reshape", x, self.sizes(plain if inferable else shape), allowzero=int(0 in plain)
        )

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = [int(axis) for axis in order]
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def slice(self, x: Value, starts: Any, limits: Any, steps: Any = None) -> Value:
        """Slices the first `len(starts)` axes."""
        axes, steps = integers(range(len(starts))), integers(steps or [1] * len(starts))
        return self.op("Slice", x, self.sizes(starts), self.sizes(limits), axes, steps)

    def model(self, metadata: dict[str, str]) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes, "model", self._inputs, self._outputs, list(self._constants.values())
        )
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="idag-jax"
        )
        helper.set_model_props(model, metadata)
        return model


def is_fixed(shape: Iterable[Any]) -> bool:
    """Whether no size depends on the number of rows."""
    return all(isinstance(size, int | np.integer) for size in shape)


def _element(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(widened(dtype))
