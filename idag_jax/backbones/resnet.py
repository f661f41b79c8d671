"""ResNet (He et al., 2016). Layers are named as in timm and torchvision, whose weights load."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from idag_jax.backbones.convolution import convolution
from idag_jax.core.early_features import early_features


def _max_pool(x: Array) -> Array:
    """Takes the maximum of 3×3 windows, with a stride of 2."""
    return jax.lax.platform_dependent(
        x, cpu=_pool_on_cpu, default=lambda x: nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    )


def _pool_on_cpu(x: Array) -> Array:
    """Computes `_max_pool` with `where`, which is faster on a CPU than reducing windows."""
    for axis in (1, 2):
        padding = [(0, 0, 0)] * 4
        padding[axis] = (0, x.shape[axis] % 2, 0)
        lowest = jnp.array(-jnp.inf, x.dtype)
        x = jax.lax.pad(x, lowest, padding)
        centre, after = jnp.unstack(
            x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1
        )
        padding[axis] = (1, -1, 0)
        before = jax.lax.pad(after, lowest, padding)
        x = jnp.where(before >= centre, before, centre)
        x = jnp.where(x >= after, x, after)
    return x


class ResNet(nn.Module):
    """Maps images to a ResNet's pooled features. The default is ResNet-18."""

    blocks: Sequence[int] = (2, 2, 2, 2)
    bottleneck: bool = False
    """Whether blocks are 1×1, strided 3×3, 1×1. With blocks (3, 4, 6, 3) that is ResNet-50."""
    width: int = 64
    widths: Sequence[int] = ()
    """Each stage's width, if it is not `width` doubled from stage to stage."""
    freeze_statistics: bool = True
    dtype: Any = None
    remat: bool = False
    train_blocks: int = 0
    """If above 0, only this many of the last blocks train."""

    @property
    def block_names(self) -> list[str]:
        return [f"layer{s}.{i}" for s, count in enumerate(self.blocks, 1) for i in range(count)]

    @nn.nowrap
    def trains(self, layer: str) -> bool:
        """Tells whether the layer or parameter with this dotted name trains."""
        last = tuple(f"{name}." for name in self.block_names[-self.train_blocks :])
        return not self.train_blocks or layer.startswith(last)

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows height width 3"], train: bool = False
    ) -> Float[Array, "rows features"]:
        init = nn.initializers.he_normal()
        conv = functools.partial(convolution, use_bias=False, dtype=self.dtype, kernel_init=init)

        def conv_norm(x: Array, width: int, size: int, stride: int, name: str, norm: str) -> Array:
            is_fixed = self.freeze_statistics or not (train and self.trains(norm))
            batch_norm = nn.BatchNorm(is_fixed, momentum=0.9, dtype=self.dtype, name=norm)
            layer = functools.partial(conv, width, size, stride, size // 2, name=name)
            if not is_fixed:
                return batch_norm(layer()(x))
            # Fixed statistics fold into the kernel, so the gradient need not keep the output.
            shift, stored = batch_norm(jnp.zeros(width)), batch_norm.variables
            variance = stored["batch_stats"]["var"] + batch_norm.epsilon
            return layer(scale=stored["params"]["scale"] * jax.lax.rsqrt(variance))(x) + shift

        # `nn.remat` needs the module as a function's first argument.
        def stem(_: nn.Module, x: Array) -> Array:
            return nn.relu(_max_pool(conv_norm(x, self.width, 7, 2, "conv1", "bn1")))

        def block(_: nn.Module, x: Array, width: int, stride: int, name: str) -> Array:
            layers = [(width, 3, stride), (width, 3, 1)]
            if self.bottleneck:
                layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = x
            for i, layer in enumerate(layers, 1):
                y = y if i == 1 else nn.relu(y)
                y = conv_norm(y, *layer, f"{name}.conv{i}", f"{name}.bn{i}")
            if stride > 1 or x.shape[-1] != y.shape[-1]:
                shortcut = f"{name}.downsample"
                x = conv_norm(x, y.shape[-1], 1, stride, f"{shortcut}.0", f"{shortcut}.1")
            return nn.relu(x + y)

        if self.remat:
            stem, block = nn.remat(stem), nn.remat(block, static_argnums=(2, 3, 4))
        x = stem(self, x)
        for stage, count in enumerate(self.blocks):
            for index in range(count):
                stride = 2 if stage and not index else 1
                width = self.widths[stage] if self.widths else self.width << stage
                x = block(self, x, width, stride, f"layer{stage + 1}.{index}")
            x = early_features(x) if stage < 2 else x
        return jnp.mean(x, (1, 2), dtype=jnp.promote_types(x.dtype, jnp.float32))
