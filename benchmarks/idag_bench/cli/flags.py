"""The options that several commands share. Each is named after the setting that it gives."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from idag_bench.settings.registry import BACKBONES


def _text(help: str, metavar: str) -> Any:
    return Option(help=help, metavar=metavar, show_default=False)


Data = Annotated[
    str | None,
    _text(
        "A folder domain/class/image, a table of features or of image paths, an .npz, tfds:NAME, "
        "or a named set: colored-mnist, palette-mnist, rotated-mnist, palette-digits, pacs, vlcs, "
        "office-home, domain-net, terra-incognita, camelyon17, waterbirds, spawrious-o2o-easy and "
        "its five siblings.",
        "DATA",
    ),
]
DataDir = Annotated[str | None, _text("Where a named set's files are.", "DIR")]
Label = Annotated[str | None, _text("The table's column to predict.", "COLUMN")]
Domain = Annotated[str | None, _text("The table's column that names the domain.", "COLUMN")]
Ignore = Annotated[list[str] | None, _text("Leave a column out; repeatable.", "COLUMN")]
Keep = Annotated[
    list[str] | None,
    _text("Learn from a column that looks like an id or a split; repeatable.", "COLUMN"),
]
Categorical = Annotated[
    list[str] | None,
    _text("Read a column of numbers or dates as categories; repeatable.", "COLUMN"),
]
Missing = Annotated[
    list[str] | None, _text("A code for unknown, as in chol=0; repeatable.", "COLUMN=VALUE")
]
Decimal = Annotated[str | None, _text("The decimal mark, if the table leaves it open.", ".|,")]
DateOrder = Annotated[
    str | None, _text("day-first, month-first or year-first, if the dates leave it open.", "ORDER")
]
Sheet = Annotated[
    str | None, _text("A workbook's sheet. Default: the one with the named columns.", "NAME")
]
Positive = Annotated[
    list[str] | None, _text("Make the label binary: the positive values, or '>0'.", "VALUES")
]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Go on without images that cannot be read.")
]
ClassShares = Annotated[
    list[str] | None,
    _text("Adjust the probabilities to a site with these class shares.", "CLASS=SHARE"),
]
Task = Annotated[str | None, Option(help="classification or regression.")]
ClassWeights = Annotated[
    list[str] | None, _text("balanced, or CLASS=WEIGHT; repeatable.", "WEIGHTS")
]

TestDomain = Annotated[str | None, Option(help="The domain to hold out.")]
TrainDomain = Annotated[
    list[str] | None, Option(help="Train on this domain; repeatable. Default: all the others.")
]
Backbone = Annotated[
    str | None,
    Option(
        help=f"{', '.join(BACKBONES)}, a name on the Hugging Face hub such as "
        "microsoft/resnet-50, or your own as FILE.py:NAME."
    ),
]
Plugin = Annotated[
    list[str] | None,
    _text("The file or module of the run's own algorithm or backbone; repeatable.", "FILE.py"),
]
Weights = Annotated[
    str | None, Option(help="A safetensors file, a Hugging Face repository, or none.")
]
Views = Annotated[
    list[str] | None,
    _text(
        "For RICE; repeatable. default, grey, recolour, edges, random-convolution, mix-style, "
        "fourier, colour-statistics, flip, flip-vertical, rotate, quarter-turn, styles, "
        "resample:COLUMN, a folder, or FILE.py:FUNCTION.",
        "NAME_OR_DIR",
    ),
]
Steps = Annotated[int | None, Option(help="The step to stop at.")]
Seed = Annotated[int | None, Option(help="Seeds the data, the split and the model.")]
CheckpointEvery = Annotated[int | None, Option(help="Steps between checkpoints.")]
SelectBy = Annotated[
    str | None,
    Option(
        help="accuracy, balanced_accuracy, worst_group_accuracy, auc, calibration_error, loss, "
        "rmse, mae or r2."
    ),
]
Swad = Annotated[bool, Option("--swad", help="Average the weights over the loss's valley.")]
Tensorboard = Annotated[bool, Option("--tensorboard", help="Also log to RUN/tensorboard.")]
Config = Annotated[Path | None, Option(help="A TOML file of settings.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting; repeatable.")
]

TestDomains = Annotated[
    list[str] | None, Option(help="Hold out only this domain; repeatable. Default: each in turn.")
]
Draws = Annotated[
    int | None, Option(help="Settings tried for each seed; the first is the defaults.")
]
Seeds = Annotated[int | None, Option(help="How many seeds.")]
Selection = Annotated[str | None, Option(help="validation, leave-one-domain-out, last or oracle.")]
Shard = Annotated[str, _text("Do only part I of N, counting from 0.", "I/N")]

KeepWeights = Annotated[
    str | None, Option(help="Which runs keep their weights: selected, the default, or all.")
]
DevicesPerTrial = Annotated[int, Option(help="The other devices train other trials meanwhile.")]
Distributed = Annotated[
    bool, Option("--distributed", help="Join the other processes of this Slurm or TPU job.")
]
Coordinator = Annotated[str | None, _text("Where process 0 listens for the others.", "HOST:PORT")]
Process = Annotated[str | None, _text("This is process I of N, counting from 0.", "I/N")]


def _run_options(
    *,
    train_domain: TrainDomain = None,
    backbone: Backbone = None,
    weights: Weights = None,
    frozen: Annotated[
        bool, Option("--frozen", help="Train on the backbone's cached features: fast on a laptop.")
    ] = False,
    train_blocks: Annotated[
        int | None, _text("Fine-tune only the backbone's last N blocks.", "N")
    ] = None,
    lora_rank: Annotated[
        int | None, _text("Fine-tune a transformer through LoRA's adapters; try 8.", "RANK")
    ] = None,
    views: Views = None,
    swad: Swad = False,
    average_from: Annotated[
        int | None, _text("Validate and keep the weights' mean from this step on; try 100.", "STEP")
    ] = None,
    head_first: Annotated[
        int | None, _text("At first, train only what follows the backbone.", "STEPS")
    ] = None,
    steps: Steps = None,
    seed: Seed = None,
    checkpoint_every: CheckpointEvery = None,
    select_by: SelectBy = None,
    tensorboard: Tensorboard = False,
    data_dir: DataDir = None,
    skip_unreadable: SkipUnreadable = False,
    label: Label = None,
    domain: Domain = None,
    ignore: Ignore = None,
    keep: Keep = None,
    categorical: Categorical = None,
    missing: Missing = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
    task: Task = None,
    positive: Positive = None,
    class_weights: ClassWeights = None,
    config: Config = None,
    set_: Set = None,
) -> None:
    """Its parameters are the options that `idag train` and `idag sweep` share."""


def with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of a training run to a command, in place of its `**keywords`."""
    *parameters, _ = inspect.signature(command).parameters.values()
    parameters = [*inspect.signature(_run_options).parameters.values(), *parameters]
    ordered = sorted(parameters, key=lambda parameter: parameter.kind)
    command.__signature__ = inspect.Signature(ordered)  # type: ignore[attr-defined]
    return command


def given(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    """Returns the arguments that the user gave, apart from those named in `others`."""
    return {
        name: value
        for name, value in arguments.items()
        if name not in others and value is not None and value is not False and value not in ([], ())
    }
