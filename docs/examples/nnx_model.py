"""iDAG's pieces inside your own NNX model, trained with `nnx.Optimizer`."""

import numpy as np
import optax
from flax import nnx

import idag_jax
from idag_jax import dag, optim

DOMAINS, CLASSES, INPUTS, WIDTH = 3, 2, 8, 16


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder = nnx.Linear(INPUTS, WIDTH, rngs=rngs)
        self.dag = idag_jax.nnx.DagLayer(WIDTH, detach_mask=True, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)
        self.prototype_head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x):
        z = nnx.tanh(self.encoder(x))
        masked, h = self.dag(z)
        return self.head(masked), z, masked, h


def loss_fn(model, prototypes, lagrangian, x, y):
    logits, z, masked, h = model(x)
    prototypes = idag_jax.update_prototypes(prototypes, z, masked, y)
    graph = model.dag.adjacency
    loss = (
        optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        + idag_jax.contrastive_loss(z, prototypes.in_domain, y)
        + idag_jax.contrastive_loss(masked, prototypes.cross_domain, y)
        + idag_jax.reconstruction_loss(graph.matrix, prototypes.in_domain, model.prototype_head)
        + 1e-3 * graph.l1_norm
        + dag.constraint_loss(lagrangian, h)
    )
    return loss, prototypes


@nnx.jit
def train_step(model, optimizer, prototypes, lagrangian, x, y):
    differentiated = nnx.value_and_grad(loss_fn, has_aux=True)
    (loss, prototypes), gradients = differentiated(model, prototypes, lagrangian, x, y)
    optimizer.update(model, gradients)
    return loss, prototypes


def draw(rng, rows):
    """Gives x, [rows, domain, inputs], and y, [rows, domain]. Each domain has its own spread."""
    x = rng.normal(size=(rows, DOMAINS, INPUTS)) * np.arange(1, DOMAINS + 1)[:, None]
    return x.astype(np.float32), (x[..., 0] + x[..., 1] > 0).astype(np.int32)


model, rng = Model(nnx.Rngs(0)), np.random.default_rng(0)
transform = optax.chain(optax.adam(3e-3), optim.project_graph())
optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
outer = optim.augmented_lagrangian()
lagrangian = outer.init(nnx.state(model, nnx.Param))
prototypes = idag_jax.init_prototypes(DOMAINS, CLASSES, WIDTH)

for step in range(1, 801):
    loss, prototypes = train_step(model, optimizer, prototypes, lagrangian, *draw(rng, 32))
    if step % 100 == 0:
        h = idag_jax.acyclicity(model.dag.adjacency.matrix)
        _, lagrangian = outer.update(h, lagrangian)
        print(f"step {step}: loss {loss:.3f}, h {h:.1e}, penalty {lagrangian.penalty:.0e}")

x, y = draw(rng, 500)
print(f"accuracy {np.mean(model(x)[0].argmax(-1) == y):.3f}")
