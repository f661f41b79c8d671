"""`idag bench pod`: the cost of a step on each of many devices, and a lower bound on its time."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from idag_bench.output.console import say, show_table
from idag_bench.speed.step_cases import PHOTO, Case
from idag_bench.speed.step_jax import build_algorithm
from idag_bench.speed.timing import Row, check_writable, in_own_process, show_and_save
from idag_data.errors import choose
from idag_jax.backbones.pretrained import PUBLISHED
from idag_jax.training.sharding import Layout
from idag_jax.training.stepper import one_step


class Hardware(NamedTuple):
    """Holds a manufacturer's peak rates for one device, per second."""

    name: str
    devices: int
    operations: float
    """In the precision that JAX gives float32 products by default: TF32, or bfloat16."""
    memory_bytes: float
    link_bytes: float
    """The bytes that a device can send to its neighbours in a ring."""


HARDWARE = (
    Hardware("8 H100 SXM", 8, 494.7e12, 3.35e12, 450e9),
    Hardware("TPU v4-32", 16, 275e12, 1.2e12, 2 * 50e9),
)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\("
)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_COLUMNS = {
    "collectives": ("collectives", ""),
    "devices": ("devices", "d"),
    "images": ("images", "d"),
    "sent_mb": ("sent MB", ",.0f"),
    "gflop": ("GFLOP", ",.0f"),
    "accessed_mb": ("read and written MB", ",.0f"),
    "memory_mb": ("memory MB", ",.0f"),
}


def traffic(program: str, devices: int) -> tuple[Counter[str], float]:
    """Counts a compiled program's collectives, and the bytes that a device sends in a ring."""
    others = (devices - 1) / devices
    per_byte = {"all-reduce": 2 * others, "reduce-scatter": devices - 1, "collective-permute": 1}
    counts, sent = Counter[str](), 0.0
    for results, kind in _COLLECTIVE.findall(program):
        counts[kind] += 1
        for bits, shape in _ARRAY.findall(results):
            values = np.prod([int(length) for length in shape.split(",") if length])
            sent += per_byte.get(kind, others) * int(bits or 8) / 8 * float(values)
    return counts, sent


def _compile(case: Case, devices: int, shard_state: bool) -> Row:
    """Returns the step's costs on each device. It is lowered for a TPU, and compiled for a CPU.

    It must run in a fresh process, since it sets the number of devices.
    """
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    algorithm, layout = build_algorithm(case, "float32"), Layout(None, shard_state)
    rows = case.batch, case.domains
    batch = {
        "x": jax.ShapeDtypeStruct((*rows, *case.shape), np.float32, sharding=layout.along(0)),
        "y": jax.ShapeDtypeStruct(rows, np.int32, sharding=layout.along(0)),
    }
    state = jax.eval_shape(algorithm.init, jax.random.key(0), batch)
    step, shardings = one_step(algorithm, layout, state), layout.state_sharding(state)
    placed = jax.tree.broadcast(shardings, state)
    state = jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), state, placed)
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(step, platforms=["tpu"], disabled_checks=anywhere)(state, batch)
    call = jax.jit(exported.call, donate_argnums=0, out_shardings=(shardings, layout.replicated))
    compiled: Any = call.lower(state, batch).compile()
    cost, memory = compiled.cost_analysis(), compiled.memory_analysis()
    counts, sent = traffic(compiled.as_text(), devices)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {
        "devices": devices,
        "images": case.batch * case.domains,
        "collectives": ", ".join(f"{count} {kind}" for kind, count in counts.most_common()),
        "sent_mb": sent / 1e6,
        "gflop": cost["flops"] / 1e9,
        "accessed_mb": cost["bytes accessed"] / 1e6,
        "memory_mb": (held - memory.alias_size_in_bytes) / 1e6,
    }


def roofline(row: Row, hardware: Hardware) -> dict[str, float]:
    """Estimates a step's time: the slower of arithmetic and memory, plus the collectives."""
    times = {
        "arithmetic ms": 1e12 * row["gflop"] / hardware.operations,
        "memory ms": 1e9 * row["accessed_mb"] / hardware.memory_bytes,
        "collectives ms": 1e9 * row["sent_mb"] / hardware.link_bytes,
    }
    step = max(times["arithmetic ms"], times["memory ms"]) + times["collectives ms"]
    return times | {"step ms": step, "images a second": 1e3 * row["images"] / step}


def run_benchmark(
    counts: list[int], backbone: str, batch: int, shard_state: bool, json_path: Path | None
) -> None:
    """Compiles the step for each count of devices, and estimates it on hardware of that size."""
    check_writable(json_path)
    backbone, rows = choose(backbone, [*PUBLISHED, "convnet"], "backbone"), []
    for devices in counts:
        say(f"Compiling for {devices} devices")
        case = Case("idag", backbone, PHOTO, batch * devices)
        row = in_own_process(_compile, case, devices, shard_state)
        matching = [hardware for hardware in HARDWARE if hardware.devices == devices]
        rows.append(row | {"estimates": {h.name: roofline(row, h) for h in matching}})
    print(f"An iDAG step on {backbone} in float32, for each simulated device")
    show_and_save(rows, _COLUMNS, ["jax"], json_path)
    if estimates := {name: times for row in rows for name, times in row["estimates"].items()}:
        print("\nEstimates from the manufacturers' peak figures, not measurements")
        show_table(
            ["hardware", *next(iter(estimates.values()))],
            [[name, *(f"{v:,.1f}" for v in times.values())] for name, times in estimates.items()],
        )
