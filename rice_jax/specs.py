"""RICE's specs for the command and the sweeps: added to ERM, to iDAG, or as augmentation."""

from dataclasses import replace
from typing import Any

from idag_jax.algorithms.baselines import erm
from idag_jax.algorithms.idag import learned_graph
from idag_jax.core.contract import ExtraLoss
from idag_jax.core.spec import Component
from rice_jax.algorithm import RiceConfig, rice_loss


def _augmentation(*, config: RiceConfig, **options: Any) -> ExtraLoss:
    return rice_loss(config=replace(config, consistency_weight=0.0), **options)


_CONSISTENCY = Component(
    name="rice",
    factory=rice_loss,
    config=RiceConfig,
    defaults={
        # A frozen backbone cannot learn invariance to the views, so they get less weight.
        "frozen": {"supervise": "inputs", "consistency_weight": 0.1},
        # A new head's logits start near zero, and their distance would hold them there.
        "fine-tuned": {"compare": "probabilities", "consistency_weight": 1.0},
    },
    search={"consistency_weight": "log10(-1, 0)"},
)
RICE = replace(erm.SPEC, name="rice", view_loss=_CONSISTENCY)
IDAG_WITH_RICE = replace(learned_graph.SPEC, name="idag+rice", view_loss=_CONSISTENCY)

AUGMENTATION = replace(
    _CONSISTENCY,
    factory=_augmentation,
    unread=("consistency_weight", "maximum", "compare", "squared", "sharpness"),
    defaults={},
    search={},
)
"""The loss through which other algorithms train on views: RICE with no consistency term."""
