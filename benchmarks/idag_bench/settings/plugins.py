"""Loads a user's algorithms, backbones and views, records them, and finds them again for a run."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from idag_bench.settings.parsing import PythonObject
from idag_data.errors import InputError, choose


class MissingPluginError(InputError):
    """Raised when a run needs code that the user has neither named nor installed."""


class ChangedPluginError(MissingPluginError):
    """Raised when a run's plug-in is no longer the code that it was trained with."""


@dataclass(frozen=True)
class Plugin:
    """A loaded plug-in. Two are equal if they hold the very same object."""

    name: str
    source: str | None
    """A file, a module's name, or None for an object that was given from Python."""
    digest: str | None
    """The SHA-256 of the file that defines it, if there is one."""
    value: Any = field(compare=False)
    identity: int

    def record(self) -> dict[str, Any]:
        names = {"name": self.name, "known_as": name_of(self.value)}
        return names | {"source": self.source, "digest": self.digest}


def name_of(value: Any) -> str:
    """Returns the name of a spec, a class or a function, or else that of the object's class."""
    name = getattr(value, "__name__", None) or getattr(value, "name", None)
    return name if isinstance(name, str) else type(value).__name__


def installed(kind: str) -> dict[str, str]:
    """Returns what packages register under the entry point `idag_jax.KINDs`, by name."""
    return {entry.name: entry.value for entry in metadata.entry_points(group=f"idag_jax.{kind}s")}


def canonical_name(reference: str, built_in: Collection[str], kind: str) -> str:
    """Returns a built-in or installed name in its standard spelling, and any other unchanged."""
    if isinstance(reference, PythonObject) or reference in built_in or ":" in reference:
        return reference
    if reference.endswith(".py"):
        raise InputError(f"Say which {kind} in that file: {reference}:NAME.")
    return choose(reference, dict.fromkeys([*built_in, *installed(kind)]), kind)


@contextlib.contextmanager
def user_errors(what: str) -> Iterator[None]:
    """Turns an error in the user's code into a sentence that has their file and line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        user_frames = [
            (f.f_code.co_filename, line) for f, line in frames if "__digest__" in f.f_globals
        ]
        place = " ({}, line {})".format(*user_frames[-1]) if user_frames else ""
        cause = str(error).partition("\n")[0]
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        raise InputError(f"{what}: {kind}{cause}{place}") from error


@functools.cache
def _executed(path: Path, code: bytes) -> types.ModuleType:
    """Runs a plug-in's file as a module, once for each content. It can import files beside it."""
    digest = hashlib.sha256(code).hexdigest()
    module = types.ModuleType(f"idag_plugin_{digest[:16]}")
    vars(module).update(__file__=str(path), __digest__=digest)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    try:
        exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    return module


def _module(source: str) -> types.ModuleType:
    with user_errors(f"The plug-in {source} could not be loaded"):
        if not source.endswith(".py"):
            return importlib.import_module(source)
        path = Path(source).expanduser().resolve()
        return _executed(path, path.read_bytes())


def _plugin(name: str, source: str | None, value: Any, module: Any) -> Plugin:
    path = Path(getattr(module, "__file__", None) or "")
    digest = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    return Plugin(name, source, digest, value, id(value))


def load(reference: str, kind: str) -> Plugin:
    """Loads what the user named: `FILE.py:NAME`, `module:NAME`, an entry point, or an object."""
    if isinstance(reference, PythonObject):
        return _plugin(name_of(reference.value), None, reference.value, None)
    source, _, name = (reference if ":" in reference else installed(kind)[reference]).rpartition(
        ":"
    )
    module = _module(source)
    name = choose(name, (key for key in vars(module) if key[:2] != "__"), f"name in {source}:")
    return _plugin(name, source, vars(module)[name], module)


def _is_installed(module: str, run: Path) -> bool:
    """Tests whether a module is an installed package, without importing it.

    Modules in the run, in the current folder and in the standard library do not count.
    """
    top = module.partition(".")[0]
    if not top.isidentifier() or top in sys.stdlib_module_names or "__main__" in module:
        return False
    spec = None if module.endswith(".py") else importlib.util.find_spec(top)
    if not spec:
        return False
    places = [
        Path(place).resolve() for place in spec.submodule_search_locations or [spec.origin or ""]
    ]
    in_site = all(
        place.is_relative_to(Path(sysconfig.get_path("purelib")).resolve()) for place in places
    )
    near = (place.parent == Path.cwd() or place.is_relative_to(run.resolve()) for place in places)
    return in_site or not any(near)


def find_stored_plugin(
    record: dict[str, Any], reference: str, kind: str, named: Sequence[Any], run: Path
) -> Plugin:
    """Finds a run's plug-in among those `named` or installed. It executes nothing else."""
    name, source, matches = record["name"], record["source"], []
    for candidate in named:
        module = _module(os.fspath(candidate)) if isinstance(candidate, str | os.PathLike) else None
        members = vars(module) if module else {name_of(candidate): candidate}
        for key, value in members.items():
            if key == name or name_of(value) == record["known_as"]:
                plugin = _plugin(name, source, value, module)
                matches.append((key == name, plugin.digest == record["digest"], plugin))
    if matches:
        return max(matches, key=lambda match: match[:2])[2]
    if reference in installed(kind):
        return load(reference, kind)
    if source and _is_installed(source, run):
        return load(f"{source}:{name}", kind)
    raise MissingPluginError(
        f"The run {run} needs the {kind} {name}{f' from {source}' if source else ''}. If you trust "
        f"that code, give --plugin {source or 'FILE.py'}, or from Python plugins=[...]."
    )
