"""RICE on token ids. Swapping a word for its synonym leaves a sentence's label unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import idag_jax
import rice_jax

WORDS = ["good", "fine", "great", "superb", "bad", "poor", "awful", "dire", "film", "movie"]
SYNONYM = jnp.arange(len(WORDS)) ^ 1  # Words 0 and 1 are synonyms, and so are 2 and 3, and so on.
LENGTH = 6


def sentences(rng, shape, dialect):
    """Each has a word of praise or blame. A dialect, 0 or 1, always picks the same synonym."""
    y = rng.integers(2, size=shape)
    ids = np.full((*shape, LENGTH), WORDS.index("film"))
    ids[..., 0] = 4 * (1 - y) + 2 * rng.integers(2, size=shape)
    attention = np.arange(LENGTH) < rng.integers(2, LENGTH + 1, size=(*shape, 1))
    return {"x": {"ids": ids + dialect, "attention": attention}, "y": y}


def swap_synonyms(key, x):
    swapped = jax.random.bernoulli(key, 0.5, x["ids"].shape)
    return x | {"ids": jnp.where(swapped, SYNONYM[x["ids"]], x["ids"])}


class BagOfWords(nnx.Module):
    def __init__(self, input_shape, *, rngs):
        self.embed = nnx.Embed(len(WORDS), 16, rngs=rngs)

    def __call__(self, x):
        return jnp.sum(self.embed(x["ids"]), axis=1, where=x["attention"][..., None])


def batches(start_step):
    """One training domain, so the arrays are [batch, 1, ...]."""
    for step in range(start_step, 1_000_000):
        yield sentences(np.random.default_rng(step), (64, 1), dialect=0)


shared = {"task": idag_jax.Classification(2), "optimizer": optax.adam(1e-2)}
algorithms = {
    "erm": idag_jax.erm(BagOfWords, **shared),
    "rice": rice_jax.rice(BagOfWords, views=swap_synonyms, **shared),
}
unseen = sentences(np.random.default_rng(2**32), (1000,), dialect=1)
for name, algorithm in algorithms.items():
    state = idag_jax.fit(algorithm, batches, steps=300).state
    accuracy = idag_jax.evaluate(algorithm, state, [unseen])["accuracy"]
    print(f"{name} on the unseen dialect: accuracy {accuracy:.3f}")
