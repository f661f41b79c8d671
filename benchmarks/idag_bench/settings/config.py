"""A run's settings, grouped by the stage that reads them. docs/settings.md is made from them.

Nothing here imports JAX, so that a mistaken value is refused at once.
"""

import difflib
import math
from dataclasses import dataclass
from typing import Literal, TypeVar

from idag_bench.settings.parsing import Settings, build_config, checked, setting_types
from idag_data.options import Options

T = TypeVar("T")

MOST_IN_A_BATCH = 500_000


@dataclass(frozen=True, kw_only=True)
class DataSettings(Options):
    """How the data is read, split and batched.

    Attributes:
        data: A folder, a table, an `.npz`, `tfds:NAME` or a named set.
        seed: The seed of a digit set's colours, the split, the batches and the first weights.
        image_size: The side, in pixels, to which image files are resized. A pretrained backbone
            resizes arrays too.
        keep_integers: Whether an integer `x` of one or two axes reaches the backbone unchanged, as
            token ids do. It is true by default with your own backbone.
        test_domain: The domain to hold out and test on.
        train_domains: The domains to train on. By default, all but the test domain.
        validation_share: The share of each training domain that is held out for validation. With
            0, every example trains and the last step is selected.
        class_weights: "balanced", or weights in the loss as CLASS=WEIGHT.
        views: The views to train with: names, folders or plug-in functions.
        view_share: With `frozen`, the share of the images that get each function's view.
        test_views: With `frozen`, whether to drop views that destroy the label.
        styles: The prompts of the view `styles`, in place of ours. {} marks the class.
        augment: Whether to crop, flip and recolour image files in training.
        crop: The rule for random crops: "fitted" to the image's shape, or "torchvision".
        batch_size: The number of examples from each domain in a step, over all devices.
    """

    data: str = ""
    test_domain: str | None = None
    train_domains: tuple[str, ...] = ()
    validation_share: float = 0.2
    class_weights: tuple[str, ...] = ()
    views: tuple[str, ...] = ()
    view_share: float = 1.0
    test_views: bool = True
    styles: tuple[str, ...] = ()
    augment: bool = True
    crop: Literal["fitted", "torchvision"] = "fitted"
    batch_size: int = 64


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The optimiser, its schedule, and the steps before it reaches the backbone.

    Attributes:
        optimizer: Empty for Adam. From Python, any Optax optimiser or a function that builds one.
        learning_rate: The learning rate at the start.
        weight_decay: The L2 penalty on weight matrices. Biases, norms and the graph have none.
        decay_biases: Whether biases and norms get the weight decay too, as in PyTorch.
        betas: Adam's two decay rates. For `dann` and `cdann` they are 0.5 and 0.9.
        decay_steps: The rate falls along a cosine to 1% over this many steps. 0 keeps it constant.
            It does not follow `steps`, so a continued run equals a longer one.
        drop_steps: At each of these steps the rate falls to a fifth.
        head_first: For this many steps, only what follows the backbone trains.
    """

    optimizer: str = ""  # A user's own is a `Given`, of which a stored run has only the name.
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    decay_biases: bool = False
    betas: tuple[float, ...] = (0.9, 0.999)
    decay_steps: int = 0
    drop_steps: tuple[int, ...] = ()
    head_first: int = 0


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """How long to train, what to record, and which checkpoint to select.

    Attributes:
        steps: The number of training steps.
        selection: Whether the model is the best checkpoint on "validation", or the "last".
        select_by: The score that selects, averaged over the training domains.
        validate_every: The number of steps between validations.
        checkpoint_every: The number of steps between checkpoints.
        log_every: The number of steps between records in `metrics.jsonl`.
        swad: Whether the model is SWAD's average of the weights.
        average_from: The model is the mean of the weights from this step on. 0 is no average.
        track_test: Whether each validation also logs the test scores. They select nothing.
        tensorboard: Whether to log to `RUN/tensorboard` too.
        shard_state: Whether to split the parameters and the optimiser's state over the devices.
    """

    steps: int = 5001
    selection: Literal["validation", "last"] = "validation"
    select_by: Literal[
        "accuracy",
        "balanced_accuracy",
        "worst_group_accuracy",
        "auc",
        "calibration_error",
        "loss",
        "rmse",
        "mae",
        "r2",
    ] = "accuracy"
    validate_every: int = 250
    checkpoint_every: int = 500
    log_every: int = 10
    swad: bool = False
    average_from: int = 0
    track_test: bool = False
    tensorboard: bool = False
    shard_state: bool = False


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    """What the backbone computes again in the backward pass, to need less memory.

    Attributes:
        micro_batches: The number of parts in which the backbone takes a batch.
        remat: Whether a pretrained backbone computes its blocks again in the backward pass.
    """

    micro_batches: int = 1
    remat: bool = False


@dataclass(frozen=True, kw_only=True)
class RunSettings(MemorySettings, LoopSettings, OptimizerSettings, DataSettings):
    """The keys without a dot.

    Attributes:
        algorithm: A built-in algorithm's name, or a plug-in as FILE.py:NAME.
        backbone: A built-in network's name, or a plug-in as FILE.py:NAME.
        frozen: Whether to compute a pretrained backbone's features once, and train on those.
    """

    algorithm: str = ""
    backbone: str = ""
    frozen: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {value}.")
        for name in ("steps", "validate_every", "checkpoint_every", "log_every", "micro_batches"):
            if not 1 <= getattr(self, name) < 2**31:
                raise ValueError(f"{name} must be at least 1, and below 2³¹.")
        if not 1 <= self.batch_size <= MOST_IN_A_BATCH:
            raise ValueError(f"batch_size is at most {MOST_IN_A_BATCH:,} a domain, and at least 1.")
        for name in ("seed", "average_from", "head_first"):
            if getattr(self, name) >= 2**31:
                raise ValueError(f"{name} must be below 2³¹.")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be two numbers from 0 to below 1.")
        if self.swad and self.average_from:
            raise ValueError("swad and average_from are two ways to average weights. Choose one.")
        if not 8 <= self.image_size <= 1024:
            raise ValueError("image_size must be from 8 to 1,024.")
        if not 0 < self.view_share <= 1:
            raise ValueError("view_share must be above 0 and at most 1.")

    def only(self, stage: type[T]) -> T:
        """Returns the part of the settings that one stage reads, such as `DataSettings`."""
        return stage(**{name: getattr(self, name) for name in setting_types(stage)})


def checked_early(settings: Settings) -> Settings:
    """Checks the keys without a dot. The others wait until the algorithm has been imported."""
    kinds = setting_types(RunSettings)
    converted: Settings = {}
    for typed, value in settings.items():
        key = typed.strip().lower().replace("-", "_")
        is_near_a_key = "." not in key and difflib.get_close_matches(key, kinds, cutoff=0.8)
        converted |= checked({key: value}, kinds) if is_near_a_key else {key: value}
    build_config({key: converted[key] for key in converted.keys() & kinds}, RunSettings)
    return converted


def data_options(settings: Settings) -> Options:
    """Returns those of the settings that say how to read the data."""
    return build_config(
        {key: settings[key] for key in settings.keys() & setting_types(Options)}, Options
    )
