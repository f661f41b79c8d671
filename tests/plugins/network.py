"""Someone's own network."""

from flax import nnx


class Net(nnx.Module):
    def __init__(self, input_shape, *, rngs, width=8):
        self.layer = nnx.Linear(input_shape[-1], width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.layer(x))))
