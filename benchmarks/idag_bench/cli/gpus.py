"""Divides a node's GPUs among the processes that Slurm or Open MPI starts on it."""

import re
from collections.abc import Mapping

from idag_data import InputError


def _tasks_on_this_node(environment: Mapping[str, str]) -> int | None:
    """Returns the number of the job's processes on this node, or None if it is unknown."""
    if "OMPI_COMM_WORLD_LOCAL_RANK" in environment:
        return int(environment.get("OMPI_COMM_WORLD_LOCAL_SIZE", 0)) or None
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or "")  # As in "2(x3),1".
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    if len(set(counts)) == 1:
        return counts[0]
    if (node := int(environment.get("SLURM_NODEID", len(counts)))) < len(counts):
        return counts[node]
    nodes = environment.get("SLURM_STEP_NUM_NODES") or environment.get("SLURM_NNODES")
    return 1 if nodes and nodes == environment.get("SLURM_NTASKS") else None


def local_gpu_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this process's GPUs, as indices into the visible ones, or None for all.

    The processes on a node get equal shares, so one that is alone gets every GPU.
    """
    rank = environment.get("OMPI_COMM_WORLD_LOCAL_RANK", environment.get("SLURM_LOCALID"))
    if rank is None or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    names = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    visible, tasks = len(names.split(",")) if names else 0, _tasks_on_this_node(environment)
    per_task = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if tasks == 1 or visible == 1 or (visible and per_task == str(visible)):
        return list(range(visible)) or None
    if not (visible and tasks):
        return [int(rank)]
    if visible < tasks:
        raise InputError(
            f"This node has {tasks} tasks but {visible} visible GPUs. Start at most one task for "
            "each GPU, or give each task its own with JAX_LOCAL_DEVICE_IDS."
        )
    share = visible // tasks
    return list(range(int(rank) * share, (int(rank) + 1) * share))
