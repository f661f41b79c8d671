"""Process-wide settings, which the command makes and the library never does."""

import contextlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from idag_bench.settings.allocator import release_after_compiling

_MAX_CACHE_BYTES = 2**29
_CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_NVIDIA_DEVICES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # Where JAX looks for a GPU.
_TRAINING_COMMANDS = ("bench", "demo", "fit", "reproduce", "sweep", "train", "views")


def trim(folder: Path, max_bytes: int) -> None:
    """Deletes the least recently used files of a folder, until the rest fit in `max_bytes`."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        files = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
        for stat, path in sorted(files, key=lambda file: -max(file[0].st_atime, file[0].st_mtime)):
            if (max_bytes := max_bytes - stat.st_size) < 0:
                Path(path).unlink(missing_ok=True)


class _CompilerHooks(SourceFileLoader):
    """Makes JAX free memory after compiling, and delete a cache entry that it cannot read.

    JAX compiles the program again, but stores it only if no file has the entry's name. It has no
    public hook for that, and its warning does not name the entry, so its reader is wrapped. This
    is an import hook so that a mistyped command need not wait for JAX to be imported.
    """

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "jax._src.compilation_cache" else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        release_after_compiling()
        read: Any = getattr(module, "get_executable_and_time", None)

        def read_or_delete(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
            try:
                return read(cache_key, *arguments, **keywords)
            except Exception:  # The decompressor and each backend fail in their own ways.
                # If deleting fails too, JAX warns and goes on.
                Path(os.environ[_CACHE_VARIABLE], f"{cache_key}-cache").unlink()
                return None, None

        module.get_executable_and_time = read_or_delete


def enable_compile_cache() -> None:
    """Turns on JAX's compile cache, in the user's folder if set. Call it before importing JAX."""
    from idag_data.cache import cache_location  # Slow enough to matter to --help.

    # JAX's own limit would read the whole folder, under a lock, at every write.
    trim(folder := cache_location() / "compiled", _MAX_CACHE_BYTES)
    os.environ.setdefault(_CACHE_VARIABLE, str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    sys.meta_path.insert(0, _CompilerHooks)


def add_cpu_platform(command: str) -> None:
    """Adds the CPU, which has float64, after the platforms that JAX_PLATFORMS names.

    Discovery uses only the CPU. Call it before importing JAX. Given both platforms, JAX silently
    skips an absent GPU, so a command that trains checks for one first.
    """
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if not platforms or "cpu" in platforms.split(","):
        return
    if platforms == "cuda" and command in _TRAINING_COMMANDS and not has_nvidia_gpu():
        from idag_data import InputError

        raise InputError(
            "JAX_PLATFORMS=cuda, but this machine shows no NVIDIA GPU. To train on the CPU, "
            "unset it."
        )
    os.environ["JAX_PLATFORMS"] = "cpu" if command == "discover" else f"{platforms},cpu"


def has_nvidia_gpu() -> bool:
    """Tests whether the machine has an NVIDIA GPU's device files, without starting JAX."""
    return any(Path(device).exists() for device in _NVIDIA_DEVICES)
