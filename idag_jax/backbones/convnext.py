"""ConvNeXt (Liu and others, 2022). Layers are named as in timm."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.convolution import Images, Kernel, convolution
from idag_jax.core.early_features import early_features

_SMALLEST_SIDE = 32


def _by_shifts(x: Images, kernel: Kernel) -> Images:
    """Convolves each channel alone, as a sum of shifted copies. XLA's own is slow on a CPU."""
    (_, height, width, _), size = x.shape, len(kernel)
    x = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    offsets = itertools.product(range(size), repeat=2)
    terms = (x[:, i : i + height, j : j + width] * kernel[i, j, 0] for i, j in offsets)
    return functools.reduce(jnp.add, terms)


def _depthwise(x: Images, kernel: Kernel, strides: Any, padding: Any, **options: Any) -> Images:
    by_xla = functools.partial(
        jax.lax.conv_general_dilated, window_strides=strides, padding=padding, **options
    )
    return jax.lax.platform_dependent(x, kernel, cpu=_by_shifts, default=by_xla)


class ConvNeXt(nn.Module):
    """Maps images to a ConvNeXt's pooled and normalised features. The default is ConvNeXt-T."""

    blocks: Sequence[int] = (3, 3, 9, 3)
    widths: Sequence[int] = (96, 192, 384, 768)
    last_epsilon: float = 1e-6
    dtype: Any = None
    remat: bool = False
    train_blocks: int = 0
    """If above 0, only this many of the last blocks train, with the layers that follow them."""

    @nn.nowrap
    def trains(self, layer: str) -> bool:
        """Tells whether the layer or parameter with this dotted name trains."""
        places = [(s, i) for s, count in enumerate(self.blocks) for i in range(count)]
        last = places[-self.train_blocks :]
        names = [f"stages.{s}.blocks.{i}." for s, i in last]
        names += [f"stages.{s}.downsample." for s, i in last[1:] if not i]
        return not self.train_blocks or layer.startswith((*names, "head."))

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows height width 3"], train: bool = False
    ) -> Float[Array, "rows features"]:
        if min(x.shape[1:3]) < _SMALLEST_SIDE:
            raise ValueError(f"ConvNeXt needs images of at least {_SMALLEST_SIDE} pixels.")
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype, use_fast_variance=False)
        dense = functools.partial(nn.Dense, dtype=self.dtype)

        def block(module: nn.Module, x: Array, name: str) -> Array:
            width = x.shape[-1]
            options: Any = {"feature_group_count": width, "conv_general_dilated": _depthwise}
            y = nn.Conv(width, (7, 7), dtype=self.dtype, name=f"{name}.conv_dw", **options)(x)
            y = dense(4 * width, name=f"{name}.mlp.fc1")(norm(name=f"{name}.norm")(y))
            y = dense(width, name=f"{name}.mlp.fc2")(nn.gelu(y, approximate=False))
            return x + y * module.param(f"{name}.gamma", nn.initializers.constant(1e-6), (width,))

        block = nn.remat(block, static_argnums=(2,)) if self.remat else block
        x = convolution(self.widths[0], 4, 4, dtype=self.dtype, name="stem.0")(x)
        x = norm(name="stem.1")(x)
        for stage, (count, width) in enumerate(zip(self.blocks, self.widths, strict=True)):
            if stage:
                name = f"stages.{stage}.downsample"
                x = norm(name=f"{name}.0")(x)
                x = convolution(width, 2, 2, dtype=self.dtype, name=f"{name}.1")(x)
            for index in range(count):
                x = block(self, x, f"stages.{stage}.blocks.{index}")
            x = early_features(x) if stage < 2 else x
        pooled = jnp.mean(x, (1, 2), dtype=jnp.promote_types(x.dtype, jnp.float32))
        return nn.LayerNorm(self.last_epsilon, use_fast_variance=False, name="head.norm")(pooled)
