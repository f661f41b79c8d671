"""A user's Optax optimiser: the name that a run stores for it, and the settings that it reads."""

import functools
import hashlib
import inspect
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from idag_bench.settings.parsing import PythonObject
from idag_data.errors import InputError

_RATE_SETTINGS = ("learning_rate", "weight_decay", "decay_steps", "drop_steps")
_ADAM_SETTINGS = ("betas", "decay_biases")
_MOST_DEPTH = 40
_PLUMBING = ("chain", "with_extra_args_support", "identity", "init_empty_state")


def is_built(optimizer: Any) -> bool:
    """Tells an optimiser, such as `optax.sgd(0.1)`, from a function that builds one."""
    return all(callable(getattr(optimizer, name, None)) for name in ("init", "update"))


def takes_weight_decay(factory: Any) -> bool:
    is_fixed = "weight_decay" in getattr(factory, "keywords", ())
    return "weight_decay" in inspect.signature(factory).parameters and not is_fixed


def unread_settings(reference: str | None) -> tuple[str, ...]:
    """Names the settings that have no effect beside this value of the `optimizer` setting."""
    if not isinstance(reference, PythonObject):
        return ()
    if is_built(reference.value):
        return *_ADAM_SETTINGS, *_RATE_SETTINGS
    return _ADAM_SETTINGS + (() if takes_weight_decay(reference.value) else ("weight_decay",))


def _function_parts(function: types.FunctionType) -> list[Any]:
    """Lists what decides a function's results: its closure, its defaults and any user's code."""
    variables = inspect.getclosurevars(function)
    parts: list[Any] = [variables.nonlocals, function.__defaults__, function.__kwdefaults__]
    if (function.__module__ or "").partition(".")[0] not in ("optax", "jax"):
        used = {name: value for name, value in variables.globals.items() if _is_constant(value)}
        parts += [function.__code__, used]
    return parts


def _is_constant(value: Any) -> bool:
    """Tests for a global that a schedule may read. A list or a dict may change as it trains."""
    return isinstance(value, numbers.Number | str | tuple | types.FunctionType | functools.partial)


def _contents(value: Any, within: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yields the functions and numbers of an optimiser, by walking its nested closures."""
    if id(value) in within or len(within) > _MOST_DEPTH:
        return
    parts: Any = ()
    if value is None or isinstance(value, numbers.Number | str | bytes):
        yield "value", str(value)
    elif isinstance(value, types.FunctionType):
        yield "function", value.__qualname__.partition(".")[0]
        parts = _function_parts(value)
    elif isinstance(value, types.CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, types.MethodType):
        parts = value.__func__, getattr(value.__self__, "__dict__", None)
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, Mapping):
        parts = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, type):
        yield "value", value.__name__
    elif getattr(getattr(value, "dtype", None), "kind", "O") in "biuf":
        yield "value", np.asarray(value).tobytes().hex()
    else:
        yield "value", type(value).__name__
    for part in parts:
        yield from _contents(part, (*within, id(value)))


def optimizer_reference(optimizer: Any) -> PythonObject:
    """Names an optimiser by its transformations, and a digest of their numbers and schedules."""
    if not (is_built(optimizer) or callable(optimizer)):
        raise InputError(
            "optimizer must be an Optax optimiser, such as optax.sgd(0.1), or a function from the "
            f"learning rate to one, such as optax.adamw, not {optimizer!r}."
        )
    built = is_built(optimizer)
    contents = list(_contents((optimizer.init, optimizer.update) if built else optimizer))
    names = [text for kind, text in contents if kind == "function" and text not in _PLUMBING]
    title = "+".join(dict.fromkeys(names if built else names[:1])) or "optimizer"
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()[:12]
    return PythonObject(f"{title}@{digest}", optimizer)


def differ_only_in_digest(first: str, second: str) -> bool:
    return first != second and first.rpartition("@")[0] == second.rpartition("@")[0]
