"""Fine-tuning part of a network: its last blocks, or LoRA's adapters.

The other weights go into the collection `FROZEN`. They are no parameters, so no algorithm
differentiates, decays or averages them, and the optimiser keeps no moments for them.
"""

from typing import Any

import flax.linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, PRNGKeyArray

from idag_jax.core.contract import FROZEN


def trains_in_part(network: Any) -> bool:
    return bool(network.train_blocks or getattr(network, "lora_rank", 0))


def split_variables(network: Any, published: Any, key: PRNGKeyArray, x: Array) -> Any:
    """Lays the published variables over random ones, and moves what does not train to `FROZEN`."""
    flat = flatten_dict(network.clone(parent=None).init(key, x)) | flatten_dict(published)

    def place(collection: str, *name: str) -> tuple[str, ...]:
        is_frozen = collection == "params" and not network.trains(".".join(name))
        return FROZEN if is_frozen else collection, *name

    return unflatten_dict({place(*path): value for path, value in flat.items()})


def _joined(variables: Any) -> Any:
    flat = flatten_dict(variables[FROZEN]) | flatten_dict(variables["params"])
    return {"params": unflatten_dict(flat)}


def with_frozen(network: nn.Module, x: Array, train: bool) -> Array:
    """Applies a bound network, which sees its frozen weights among its parameters."""
    apply = nn.map_variables(lambda network: network(x, train), ["params", FROZEN], _joined)
    return apply(network)
