"""Where a command may write: never into the data, and never over a file that it did not write."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from idag_bench.output.files import refuse_url
from idag_data.errors import InputError

RUN, SWEEP, DISCOVERY = "a run", "a sweep", "a discovered graph"
VIEWS, EXPERIMENT = "learned views", "an experiment"

_MANIFESTS = {
    SWEEP: ("sweep.json", "trials"),
    RUN: ("config.json", "config"),
    DISCOVERY: ("discovery.json", "variables"),
    VIEWS: ("views.json", "domains"),
    EXPERIMENT: ("figures.json", "parts"),
}
"""By kind of folder: the file that marks it, and a key of that file."""


def starts_with(path: Path, opening: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(opening)) == opening


def is_versioned(path: Path, *keys: str) -> bool:
    """Says whether a file is a JSON object with a `format_version` and these keys."""
    try:
        contents = json.loads(path.read_bytes()) if starts_with(path, b"{") else {}
    except ValueError:
        return False
    return {"format_version", *keys} <= contents.keys()


def kinds_in(folder: Path) -> list[str]:
    """Lists the kinds of our output that a folder is."""
    return [kind for kind, (name, key) in _MANIFESTS.items() if is_versioned(folder / name, key)]


def _refuse_inside(out: Path, data: Iterable[Path]) -> None:
    """A file there could be read as an example, and a folder as a domain or a class."""
    for source in data:
        places = (out.resolve(), out.parent.resolve() / out.name) if out.name != ".." else ()
        if source.is_dir() and any(place.is_relative_to(source.resolve()) for place in places):
            raise InputError(f"{out} is inside the data, {source}. Write to a place outside it.")


def _not_ours(path: Path, command: str, option: str) -> InputError:
    return InputError(
        f"{path} exists, and `idag {command}` did not write it. Move it, or choose another "
        f"{option}."
    )


def check_file(
    out: Path,
    command: str,
    is_ours: Callable[[Path], bool],
    data: Iterable[Path] = (),
    option: str = "--out",
) -> None:
    """Refuses a folder, a place inside the `data`, and any file but one of this command's."""
    refuse_url(out)
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give {option} a file.")
    if os.path.lexists(out) and not (out.is_file() and is_ours(out)):
        raise _not_ours(out, command, option)
    if not out.exists():
        _refuse_inside(out, data)


def check_folder(
    out: Path, command: str, kind: str, names: Iterable[str] = (), data: Iterable[Path] = ()
) -> None:
    """Refuses a folder that is inside the `data`, or holds another kind of our output.

    Unless the folder is of this `kind` already, it must have none of the `names` that the command
    writes. Other files may stay in it.
    """
    refuse_url(out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if kind in (kinds := kinds_in(out)):
        return
    if kinds:
        raise InputError(f"{out} holds {kinds[0]}, not {kind}. Choose another --out.")
    _refuse_inside(out, data)
    taken = [out / name for name in names if os.path.lexists(out / name)]
    if taken and kind not in kinds_in(out):  # Another process of this command may have begun it.
        raise _not_ours(taken[0], command, "--out")
