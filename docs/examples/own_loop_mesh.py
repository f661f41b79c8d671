"""iDAG + RICE in your own loop, on a mesh that spans processes. Run again to resume.

Start it once on each host, as `python own_loop_mesh.py HOST:PORT RANK PROCESSES` with the first
host's address, in a folder that they share. With no arguments it uses this host's devices.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec

import idag_data
import idag_jax
import rice_jax

STEPS, BATCH_SIZE = 600, 32

if sys.argv[1:]:  # On a TPU pod or under Slurm, `jax.distributed.initialize()` finds all this.
    address, rank, processes = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, processes, rank, **options)
mesh = jax.make_mesh((jax.device_count(),), ("batch",))
by_rows = NamedSharding(mesh, PartitionSpec("batch"))


def site(offset):
    """Each site has its own offset in the last input, which says nothing about the label."""
    x = np.random.default_rng(offset).normal(size=(1000, 8)) + offset * np.eye(8)[-1]
    return idag_data.Examples(np.float32(x), np.int32(x[:, 0] > x[:, 1]))


def move_offset(key, x):
    return x.at[..., -1].add(4 * jax.random.normal(key, x.shape[:2]))


sites = {"north": site(0), "south": site(1)}
task = idag_jax.Classification(2)
algorithm = idag_jax.idag(
    idag_jax.backbones.MLP((16,)),
    task=task,
    optimizer=optax.adam(3e-3),
    extra_losses=[rice_jax.rice_loss(task=task, views=move_offset)],
)


def batches(start_step):
    """Each process reads its own rows of every batch."""
    share = jax.process_index(), jax.process_count()
    stream = idag_data.tf_dataset(sites, BATCH_SIZE, start_step=start_step, share=share)
    for own_rows in stream.as_numpy_iterator():
        yield jax.make_array_from_process_local_data(by_rows, own_rows)


state = algorithm.init(jax.random.key(0), next(batches(0)))
mine = slice(jax.process_index(), None, jax.process_count())
own = {name: examples.take(mine) for name, examples in sites.items()}
state = idag_jax.refit(algorithm, state, lambda: idag_data.full_pass(own))  # Looks for shortcuts.
train_step = jax.jit(algorithm.step, donate_argnums=0)
outer_update = jax.jit(algorithm.outer, donate_argnums=0)

options = ocp.CheckpointManagerOptions(max_to_keep=2)
with ocp.CheckpointManager(Path("checkpoints").absolute(), options=options) as manager:
    if start := manager.latest_step() or 0:
        state = manager.restore(start, args=ocp.args.StandardRestore(state))
    for step, batch in zip(range(start + 1, STEPS + 1), batches(start), strict=False):
        state, metrics = train_step(state, batch)
        if step % algorithm.outer_every == 0:
            state = outer_update(state)
            manager.save(step, args=ocp.args.StandardSave(state))
            print(f"step {step}: loss {metrics['loss']:.3f}, h {metrics['h']:.1e}")

scores = idag_jax.evaluate(algorithm, state, idag_data.evaluation_batches(site(8).take(mine)))
print(f"accuracy {scores['accuracy']:.3f}")
