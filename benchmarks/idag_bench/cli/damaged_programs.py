"""Replaces a compiled program that JAX's persistent cache cannot read.

JAX compiles it again, but stores the result only if no file has the entry's name. It has no public
hook for that, and its warning does not name the entry, so its reader is wrapped.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_MODULE, _READER = "jax._src.compilation_cache", "get_executable_and_time"


def _deleting_damaged(read: Callable[..., Any], folder: Path) -> Callable[..., Any]:
    def read_or_delete(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return read(cache_key, *arguments, **keywords)
        except Exception:  # The decompressor and each backend fail in their own ways.
            (folder / f"{cache_key}-cache").unlink()  # If this fails too, JAX warns and goes on.
            return None, None

    return read_or_delete


class _OnImport:
    """Wraps the reader when JAX is imported, which a mistyped command never has to wait for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                if read := getattr(module, _READER, None):
                    setattr(module, _READER, _deleting_damaged(read, self._folder))

            loader.exec_module = execute_and_wrap
        return spec


def replace_damaged_programs(folder: Path) -> None:
    """Call it before importing JAX, with the folder of its persistent cache."""
    sys.meta_path.insert(0, _OnImport(folder))
