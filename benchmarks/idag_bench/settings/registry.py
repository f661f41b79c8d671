"""The built-in algorithms and backbones, by name. Nothing is imported until it is chosen."""

BASELINES = (
    *("erm", "irm", "groupdro", "dann", "mtl", "coral", "vrex"),
    *("mixup", "mmd", "cdann", "sd", "rsc", "sagnet", "arm", "mldg", "fish", "fishr", "andmask"),
    *("sandmask", "iga", "selfreg", "ib-erm", "ib-irm", "causirl-coral", "causirl-mmd", "eqrm"),
    *("rdm", "miro", "jtt", "dfr"),
)
ALGORITHMS = {
    "auto": "idag_jax.solvers.auto:SPEC",
    "idag": "idag_jax.algorithms.idag.learned_graph:SPEC",
    "idag-drift": "idag_jax.algorithms.idag.drift:SPEC",
    "idag-features": "idag_jax.algorithms.idag.solved_graph:SPEC",
    "idag-inputs": "idag_jax.algorithms.idag.inputs:SPEC",
    "rice": "rice_jax.specs:RICE",
    "idag+rice": "rice_jax.specs:IDAG_WITH_RICE",
    "erm++": "idag_jax.algorithms.baselines.erm:PLUS_PLUS",
    "linear-probe": "idag_jax.solvers.linear.heads:LINEAR_PROBE",
    "zero-shot": "idag_jax.solvers.linear.heads:ZERO_SHOT",
    **{name: f"idag_jax.algorithms.baselines.{name.replace('-', '_')}:SPEC" for name in BASELINES},
}
DEFAULT = "auto"
"""For a table, and for frozen features."""

REFERENCE = "erm"
"""What a report tests every other method against."""

WITH_TEXT = ("siglip-base",)
TRANSFORMERS = ("dinov2-small", "dinov2-base", "vit-base", "clip-base", *WITH_TEXT)
PRETRAINED = ("resnet18", "resnet50", "convnext-tiny", *TRANSFORMERS)
BACKBONES = ("linear", "mlp", "convnet", *PRETRAINED)
STYLES_VIEW = "styles"
DEFAULT_VIEWS = "default"
