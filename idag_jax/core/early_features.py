"""The point inside a backbone at which a view can change the features, as MixStyle does."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from jaxtyping import Array

FeatureChange = Callable[[Array], Array]
"""Maps early features, [rows, positions..., channels], to others of the same shape."""

_change: contextvars.ContextVar[FeatureChange | None] = contextvars.ContextVar("", default=None)


def early_features(features: Array) -> Array:
    """Marks the features of a backbone's early layer, where the view `mix_style` acts.

    The built-in image backbones call it. Call it in your own Linen or NNX module, outside any
    `jit` or `remat` of its own, to use that view.

    Args:
        features: Feature maps or tokens, [rows, positions..., channels].

    Returns:
        The same features, except while such a view is being computed.

    Example:
        >>> import flax.linen as nn
        >>> class Net(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, images):
        ...         maps = idag_jax.backbones.early_features(nn.relu(nn.Conv(8, (3, 3))(images)))
        ...         return nn.relu(nn.Conv(16, (3, 3))(maps)).mean((1, 2))
        >>> Net().init_with_output(jax.random.key(0), jnp.ones((2, 8, 8, 3)))[0].shape
        (2, 16)
    """
    change = _change.get()
    return features if change is None else change(features)


@contextlib.contextmanager
def changing_early_features(change: FeatureChange) -> Iterator[None]:
    """Has `early_features` apply `change`, and refuses a backbone that never calls it."""
    reached = []

    def recorded(features: Array) -> Array:
        reached.append(True)
        return change(features)

    token = _change.set(recorded)
    try:
        yield
    finally:
        _change.reset(token)
    if not reached:
        raise ValueError(
            "A view inside the network needs a built-in image backbone, or one of your own that "
            "calls idag_jax.backbones.early_features."
        )
