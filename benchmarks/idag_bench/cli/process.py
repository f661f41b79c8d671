"""Settings of the whole process, which the command makes and the library never does."""

import contextlib
import os
from pathlib import Path

from idag_bench.cli.damaged_programs import replace_damaged_programs

_MOST_COMPILED_BYTES = 2**29
_NVIDIA_DEVICES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # Where JAX looks for a GPU.
_TRAINING_COMMANDS = ("bench", "demo", "fit", "reproduce", "sweep", "train", "views")


def trim(folder: Path, most_bytes: int) -> None:
    """Deletes the files that were used longest ago, until the rest fit."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        files = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
        for stat, path in sorted(files, key=lambda each: -max(each[0].st_atime, each[0].st_mtime)):
            if (most_bytes := most_bytes - stat.st_size) < 0:
                Path(path).unlink(missing_ok=True)


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has. Call it before importing JAX."""
    from idag_data.cache import cache_location  # Slow enough to matter to --help.

    # JAX's own limit would read the whole folder, under a lock, at every write.
    trim(folder := cache_location() / "compiled", _MOST_COMPILED_BYTES)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    replace_damaged_programs(Path(os.environ["JAX_COMPILATION_CACHE_DIR"]))


def keep_the_cpu(command: str) -> None:
    """Adds the CPU, which has float64, after the platforms that JAX_PLATFORMS names.

    Discovery uses nothing else. Call it before importing JAX. Given both, JAX passes over an
    absent GPU without a word, so a command that trains checks for one first.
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
    return any(Path(device).exists() for device in _NVIDIA_DEVICES)
