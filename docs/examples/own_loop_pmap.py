"""iDAG + RICE in your own loop, with tf.data, `pmap` and Orbax. Run it again to resume."""

from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import tensorflow as tf
from sklearn.datasets import load_digits

import idag_data
import idag_jax
import rice_jax

STEPS, BATCH_SIZE, DEVICES = 600, 32, jax.local_device_count()
digits = load_digits()
COLOURS = np.random.default_rng(0).uniform(0.1, 1, (10, 3))


def domain(rows, agreement):
    """Real digits, of which this share has its class's colour."""
    rng, y = np.random.default_rng(rows.start), digits.target[rows]
    colour = COLOURS[np.where(rng.random(len(y)) < agreement, y, rng.integers(10, size=len(y)))]
    return {"x": np.float32(digits.images[rows, ..., None] / 16 * colour[:, None, None]), "y": y}


DOMAINS = [domain(slice(0, 700), 1.0), domain(slice(700, 1400), 0.8)]


def recolour(key, x):
    colour = jax.random.uniform(key, (*x.shape[:2], 1, 1, 3), minval=0.1)
    return x.max(-1, keepdims=True) / x.max((2, 3, 4), keepdims=True) * colour


def batches(start_step):
    datasets = [tf.data.Dataset.from_tensor_slices(each) for each in DOMAINS]
    return idag_data.zip_domains(datasets, BATCH_SIZE, start_step=start_step).as_numpy_iterator()


def copies(state):
    return jax.tree.map(lambda leaf: np.stack([leaf] * DEVICES), state)


def one_copy(states):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0, ...], states)


task = idag_jax.Classification(10)
algorithm = idag_jax.idag(
    idag_jax.backbones.MLP((64,)),
    task=task,
    optimizer=optax.adam(3e-3),
    extra_losses=[rice_jax.rice_loss(task=task, views=recolour)],
    axis_name="devices",
)
state = algorithm.init(jax.random.key(0), next(batches(0)))
everything = jax.tree.map(lambda *each: np.stack(each, axis=1), *DOMAINS)
options = ocp.CheckpointManagerOptions(max_to_keep=2)
with ocp.CheckpointManager(Path("checkpoints").absolute(), options=options) as manager:
    if start := manager.latest_step() or 0:
        state = manager.restore(start, args=ocp.args.StandardRestore(state))
    train_step = jax.pmap(algorithm.step, "devices", donate_argnums=0)
    outer_update = jax.pmap(algorithm.outer, donate_argnums=0)
    states = copies(state)
    for step, batch in zip(range(start + 1, STEPS + 1), batches(start), strict=False):
        shares = jax.tree.map(lambda array: array.reshape(DEVICES, -1, *array.shape[1:]), batch)
        states, metrics = train_step(states, shares)
        if step % algorithm.outer_every == 0:
            state = idag_jax.refit(algorithm, one_copy(outer_update(states)), lambda: [everything])
            manager.save(step, args=ocp.args.StandardSave(state))
            states = copies(state)
            print(f"step {step}: loss {metrics['loss'][0]:.3f}, h {metrics['h'][0]:.1e}")

unseen = [domain(slice(1400, None), 0.0)]
print(f"accuracy {idag_jax.evaluate(algorithm, state, unseen)['accuracy']:.3f}")
