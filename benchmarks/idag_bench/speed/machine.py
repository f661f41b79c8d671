"""Describes this machine for `idag doctor`: its devices, library versions and caches."""

import contextlib
import os
from collections import Counter
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
from huggingface_hub.constants import HF_HUB_CACHE

from idag_bench.runs.folder import versions
from idag_data import InputError
from idag_data.cache import cache_location
from idag_data.cores import usable_cores

_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-rocm7-plugin", "libtpu")
_OPTIONAL = (*_PLUGINS, "tensorflow-cpu", "tensorflow")


def _describe_folder(folder: Path) -> str:
    """Returns a folder's path and size, and says if it is not writable."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    size = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # Another process may be trimming it.
            size += path.lstat().st_size
    warning = "" if os.access(nearest, os.W_OK) else ", not writable"
    return f"{folder}, {size / 2**20:,.0f} MiB{warning}"


def _installed_versions(names: tuple[str, ...]) -> dict[str, str]:
    installed = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    return installed


def _precision_of_products() -> str:
    """Measures how many bits of a float32 survive a matrix product, as training computes it."""
    powers = np.float32(2) ** -np.arange(1, 24, dtype=np.float32)
    values = np.resize(1 + powers, (256, 256))  # Large enough for a GPU's tensor cores.
    product = jax.jit(jax.numpy.matmul)(values, np.eye(256, dtype=np.float32))
    bits = int(np.sum(np.asarray(product)[0, :23] == 1 + powers))
    name = {23: "full float32", 10: "TF32", 7: "bfloat16"}.get(bits, "reduced precision")
    return f"{name}, with {bits} of 23 bits"


def check_jax_starts() -> None:
    """Raises `InputError` if JAX cannot start its backend."""
    try:
        jax.devices()
    except RuntimeError as error:
        raise InputError(f"JAX cannot start: {error}") from error


def check_accelerator_in_use(has_gpu: bool) -> None:
    """Raises `InputError` if JAX is on the CPU although it should be on an accelerator."""
    platforms = jax.config.jax_platforms or ""  # type: ignore[attr-defined]
    if jax.default_backend() != "cpu" or platforms.startswith("cpu"):
        return
    if platforms:
        cause = f"JAX_PLATFORMS asks for {platforms.partition(',')[0]}. Check the driver"
    elif plugins := _installed_versions(_PLUGINS):
        cause = f"{min(plugins)} is installed. Check the driver, and that the job has the device"
    elif has_gpu:
        cause = 'this machine has an NVIDIA GPU. Install ".[cuda]"'
    elif Path("/dev/accel0").exists() or "TPU_ACCELERATOR_TYPE" in os.environ:
        cause = 'this machine has a TPU. Install ".[tpu]"'
    else:
        return
    raise InputError(
        f"JAX has fallen back to the CPU, though {cause}. If the CPU is meant, set "
        "JAX_PLATFORMS=cpu."
    )


def describe_machine() -> list[list[str]]:
    """Returns the rows of `idag doctor`'s first table, each a name and a value."""
    kinds = Counter(device.device_kind for device in jax.devices())
    devices = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    if memory := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        devices += f", with {memory / 2**30:.0f} GiB each for JAX"
    if jax.default_backend() == "cpu":
        devices += '; for an accelerator, install ".[cuda]" or ".[tpu]"'
    libraries = versions() | _installed_versions(_OPTIONAL)
    return [
        ["devices", devices],
        ["float32 products", _precision_of_products()],
        ["processes", f"{jax.process_count()}; this one may use {usable_cores()} cores"],
        *map(list, libraries.items()),
        ["features and programs", _describe_folder(cache_location())],
        ["pretrained weights", _describe_folder(Path(HF_HUB_CACHE))],
    ]
