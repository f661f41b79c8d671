"""The options that several commands share. Each is named after the setting that it gives."""

from typing import Annotated, Any

from typer import Option


def _text(help: str, metavar: str) -> Any:
    return Option(help=help, metavar=metavar, show_default=False)


Data = Annotated[
    str | None,
    _text(
        "A folder domain/class/image, a table, an .npz, tfds:NAME, or a named set: colored-mnist, "
        "palette-mnist, rotated-mnist, palette-digits, pacs, vlcs, office-home, domain-net.",
        "DATA",
    ),
]
DataDir = Annotated[str | None, _text("Where a named set's files are.", "DIR")]
Label = Annotated[str | None, _text("The table's column to predict.", "COLUMN")]
Domain = Annotated[str | None, _text("The table's column that names the domain.", "COLUMN")]
Ignore = Annotated[list[str] | None, _text("Leave a column out; repeatable.", "COLUMN")]
Categorical = Annotated[
    list[str] | None, _text("Read a column of numbers as categories; repeatable.", "COLUMN")
]
Missing = Annotated[
    list[str] | None, _text("A code for unknown, as in chol=0; repeatable.", "COLUMN=VALUE")
]
Decimal = Annotated[str | None, _text("The decimal mark, if the table leaves it open.", ".|,")]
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

_SETTING_OF = {"train_domain": "train_domains", "weights": "model.weights"}


def given(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    """The settings among a command's arguments that the user gave, leaving out the `others`."""
    return {
        _SETTING_OF.get(name, name): value
        for name, value in arguments.items()
        if name not in others and value is not None and value is not False and value not in ([], ())
    }
