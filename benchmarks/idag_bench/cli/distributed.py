"""Joins this process to the others of a job on several hosts."""

import ipaddress
import os
import re
import socket
import sys

from idag_bench.cli.gpus import local_gpu_ids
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
    address = min(addresses, key=lambda ip: (ip.is_loopback, ip.version))
    if address.is_loopback:
        cause = f"On this host, {host} means {address}, which no other host can reach."
        advice = "Give --coordinator this host's address on the cluster's network, as IP:PORT."
        if _has_other_nodes():
            raise InputError(f"{cause} {advice}")
        say(f"{cause} Ignore this if the job has one host. {advice}")
    return f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"


def _has_other_nodes() -> bool:
    """Tests whether the launcher says that the job has processes on other hosts."""
    everywhere, here = (os.environ.get(f"OMPI_COMM_WORLD_{n}") for n in ("SIZE", "LOCAL_SIZE"))
    return everywhere != here or int(os.environ.get("SLURM_STEP_NUM_NODES", 1)) > 1


def _detect_cluster(coordinator: str | None) -> tuple[str, int, int]:
    """Returns the coordinator, this process's index and the number of processes.

    `jax.distributed.initialize` can detect them too, but its bind address depends on the result.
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


def _parse_options(coordinator: str | None, process: str | None) -> tuple[str, int, int]:
    """Returns the same as `_detect_cluster`, from --coordinator and --process."""
    match = re.fullmatch(r"(\d+)/(\d+)", process or "")
    if not (coordinator and match and int(match[1]) < int(match[2])):
        raise InputError("Give --coordinator HOST:PORT and --process I/N, with I from 0 to N−1.")
    return coordinator, int(match[1]), int(match[2])


def _keep_stdout_for_results() -> None:
    """Sends what native libraries print to stderr. Only the first process keeps `sys.stdout`."""
    import jax

    results = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)  # Gloo prints to stdout once the backend starts.
    sys.stdout = results if jax.process_index() == 0 else open(os.devnull, "w")  # noqa: PTH123, SIM115


def join(detect: bool, coordinator: str | None, process: str | None) -> None:
    """Starts `jax.distributed` if the options ask for it. Call it before JAX computes anything."""
    if not (detect or coordinator or process):
        return
    if coordinator and not re.fullmatch(r".+:\d+", coordinator):
        raise InputError(f"Give --coordinator HOST:PORT, not {coordinator}.")
    # XLA would divide GPU autotuning among the processes, and wait for one that had a cache hit.
    if "xla_gpu_shard_autotuning" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        if detect and not process:
            address, index, count = _detect_cluster(coordinator)
        else:
            address, index, count = _parse_options(coordinator, process)
        listening = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
        jax.distributed.initialize(
            coordinator_address=address,
            coordinator_bind_address=listening or (address if index else _bind_address(address)),
            num_processes=count,
            process_id=index,
            local_device_ids=local_gpu_ids(os.environ),
            cluster_detection_method="deactivate",
            initialization_timeout=_SECONDS_TO_JOIN,
        )
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(f"The processes could not be joined: {error}") from error
    _keep_stdout_for_results()
