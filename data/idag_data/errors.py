"""The error for a user's mistakes, and helpers that word its messages."""

import difflib
import unicodedata
from collections.abc import Iterable

_MAX_NAMES_SHOWN = 20


class InputError(ValueError):
    """Raised for a mistake in the user's data or options. The message says what to change.

    Example:
        >>> try:
        ...     idag_data.load("absent.csv")
        ... except idag_data.InputError as error:
        ...     print(error)
        There is no file or folder absent.csv.
    """


def listed(names: Iterable[object]) -> str:
    """Joins names with commas for a message, abbreviating a long list."""
    names = [str(name) for name in names]
    more = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + more


def fold(name: str) -> str:
    """Normalises a name, so that letter case, spaces and underscores do not matter."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def choose(name: str, options: Iterable[str], kind: str) -> str:
    """Returns the option that `name` means, or raises an error that suggests the nearest."""
    options = list(options)
    if name in options:
        return name
    folded = {fold(option): option for option in options}
    wanted = fold(name)
    if wanted in folded and len(folded) == len(options):
        return folded[wanted]
    close = [key for key in folded if key.endswith(f".{wanted}")]
    close = close or difflib.get_close_matches(wanted, folded)
    suggestion = f" Did you mean {' or '.join(folded[key] for key in close)}?" if close else ""
    choices = "" if close and len(options) > _MAX_NAMES_SHOWN else f" Choices: {listed(options)}."
    raise InputError(f"Unknown {kind} {name!r}.{suggestion}{choices}")
