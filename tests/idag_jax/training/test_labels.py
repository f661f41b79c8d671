"""A label that is no class is never trained on or scored as one."""

import jax.numpy as jnp
import numpy as np
import pytest

import idag_jax
from idag_jax.backbones import MLP
from tests.support import CLASSES, make_batch

TASK = idag_jax.Classification(CLASSES)
ERM = idag_jax.erm(MLP(()), task=TASK)


def with_label(label):
    batch = make_batch(1)
    batch["y"][3, 1] = label
    return batch


@pytest.mark.parametrize("label", [-1, -100, CLASSES])
def test_it_is_refused_by_name(label):
    for algorithm in (ERM, idag_jax.linear_probe(task=TASK)):
        with pytest.raises(ValueError, match=f"label {label},"):
            idag_jax.fit(algorithm, [make_batch(0), with_label(label)])
    state = idag_jax.fit(ERM, [make_batch(0)]).state
    with pytest.raises(ValueError, match=f"label {label},"):
        idag_jax.evaluate(ERM, state, [{k: v[:, 1] for k, v in with_label(label).items()}])


def test_in_a_pure_step_its_loss_is_nan_unless_it_is_masked():
    assert np.isnan(TASK.loss(jnp.zeros((3, CLASSES)), jnp.array([-1, 0, CLASSES]))).tolist() == [
        1,
        0,
        1,
    ]
    batch = with_label(-1)
    history = idag_jax.fit(ERM, [batch | {"mask": batch["y"] >= 0}]).history
    assert np.isfinite(history[0]["loss"])
