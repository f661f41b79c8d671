"""Joins this process to the others of a job on several hosts."""

import ipaddress
import os
import re
import socket
import sys

from idag_bench.cli.gpus import own_gpus
from idag_bench.output.console import say
from idag_data import InputError

_SECONDS_TO_JOIN = 300


def _bind_address(coordinator: str) -> str:
    """Returns the one address that the coordinator listens on. JAX's default is all of them."""
    host, _, port = coordinator.rpartition(":")
    if re.fullmatch(r"localhost|[\d.]+|\[.*\]", host):
        return coordinator
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"The coordinator's name, {host}, has no address: {error}") from error
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in entries]
    address = min(addresses, key=lambda each: (each.is_loopback, each.version))
    if address.is_loopback:
        cause = f"On this host, {host} means {address}, which no other host can reach."
        way = "Give --coordinator this host's address on the cluster's network, as IP:PORT."
        if _has_other_nodes():
            raise InputError(f"{cause} {way}")
        say(f"{cause} Are there others? {way}")
    return f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"


def _has_other_nodes() -> bool:
    """Tests whether the launcher says that the job has processes on other hosts."""
    everywhere, here = (os.environ.get(f"OMPI_COMM_WORLD_{n}") for n in ("SIZE", "LOCAL_SIZE"))
    return everywhere != here or int(os.environ.get("SLURM_STEP_NUM_NODES", 1)) > 1


def _detected(coordinator: str | None) -> tuple[str, int, int]:
    """Returns the coordinator, this process's index and the number of processes.

    `initialize` would find the same, but only in the call that must be told where to listen.
    """
    from jax._src.clusters import ClusterEnv

    address, count, index, _ = ClusterEnv.auto_detect_unset_distributed_params(
        coordinator_address=coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"),
        num_processes=None,
        process_id=None,
        local_device_ids=None,
        cluster_detection_method=None,
        initialization_timeout=_SECONDS_TO_JOIN,
    )
    if address is None or index is None or count is None:
        raise InputError(
            "--distributed found no cluster, such as Slurm, Open MPI or a TPU pod. Give "
            "--coordinator HOST:PORT and --process I/N."
        )
    return address, index, count


def _given(coordinator: str | None, process: str | None) -> tuple[str, int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", process or "")
    if not (coordinator and match and int(match[1]) < int(match[2])):
        raise InputError("Give --coordinator HOST:PORT and --process I/N, with I from 0 to N−1.")
    return coordinator, int(match[1]), int(match[2])


def _compile_independently() -> None:
    """Stops XLA from sharing out the tuning of GPU kernels among the processes.

    One that finds the program in its cache does not compile, and the rest would wait for its part.
    """
    if "xla_gpu_shard_autotuning" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()


def _keep_stdout_for_results() -> None:
    import jax

    results = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)  # Gloo chatters on stdout, once the backend starts.
    sys.stdout = results if jax.process_index() == 0 else open(os.devnull, "w")  # noqa: PTH123, SIM115


def join(detect: bool, coordinator: str | None, process: str | None) -> None:
    """Call it before JAX computes anything. Only the first process goes on printing results."""
    if not (detect or coordinator or process):
        return
    if coordinator and not re.fullmatch(r".+:\d+", coordinator):
        raise InputError(f"Give --coordinator HOST:PORT, not {coordinator}.")
    _compile_independently()
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        is_detected = detect and not process
        address, index, count = (
            _detected(coordinator) if is_detected else _given(coordinator, process)
        )
        listening = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
        jax.distributed.initialize(
            coordinator_address=address,
            coordinator_bind_address=listening or (address if index else _bind_address(address)),
            num_processes=count,
            process_id=index,
            local_device_ids=own_gpus(os.environ),
            cluster_detection_method="deactivate",
            initialization_timeout=_SECONDS_TO_JOIN,
        )
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(f"The processes could not be joined: {error}") from error
    _keep_stdout_for_results()
