"""Keeps each algorithm's compiled programs, so that a second `fit` compiles nothing."""

import weakref
from collections.abc import Hashable
from typing import Any, TypeVar

from idag_jax.core.contract import Algorithm

T = TypeVar("T")

_programs: weakref.WeakKeyDictionary[Algorithm, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def remembered(algorithm: Algorithm, key: Hashable, program: T) -> T:
    """Returns the first program that was given for this algorithm and key.

    It is freed with the algorithm, so it must refer to the algorithm's functions only, and not to
    the `Algorithm` itself.
    """
    return _programs.setdefault(algorithm, {}).setdefault(key, program)
