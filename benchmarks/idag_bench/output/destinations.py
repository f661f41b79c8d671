"""Checks where a command may write: never into the data, or over a file that it did not write."""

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
"""For each kind of output folder, the JSON file that identifies it and a key of that file."""


def starts_with(path: Path, opening: bytes) -> bool:
    """Returns whether `path` is a file that begins with these bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(opening)) == opening


def is_versioned_json(path: Path, *keys: str) -> bool:
    """Returns whether a file is a JSON object with a `format_version` and these keys."""
    try:
        contents = json.loads(path.read_bytes()) if starts_with(path, b"{") else {}
    except ValueError:
        return False
    return {"format_version", *keys} <= contents.keys()


def output_kinds(folder: Path) -> list[str]:
    """Returns the kinds of output, such as `RUN`, that a folder holds."""
    return [
        kind for kind, (name, key) in _MANIFESTS.items() if is_versioned_json(folder / name, key)
    ]


def _refuse_inside(out: Path, data: Iterable[Path]) -> None:
    """Refuses a path inside the data, where it would be read as an example, domain or class."""
    for source in data:
        places = (out.resolve(), out.parent.resolve() / out.name) if out.name != ".." else ()
        if source.is_dir() and any(place.is_relative_to(source.resolve()) for place in places):
            raise InputError(f"{out} is inside the data, {source}. Write to a place outside it.")


def _foreign_file_error(path: Path, command: str, option: str) -> InputError:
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
    """Checks that `idag COMMAND` may write the file `out`.

    Raises:
        InputError: If `out` is a URL, a folder, a new file inside the `data`, or an existing file
            that `is_ours` does not recognise as this command's.
    """
    refuse_url(out)
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give {option} a file.")
    if os.path.lexists(out) and not (out.is_file() and is_ours(out)):
        raise _foreign_file_error(out, command, option)
    if not out.exists():
        _refuse_inside(out, data)


def check_folder(
    out: Path, command: str, kind: str, names: Iterable[str] = (), data: Iterable[Path] = ()
) -> None:
    """Checks that `idag COMMAND` may write output of this `kind` to the folder `out`.

    A folder that already holds this kind is accepted. Any other must be outside the `data`, hold
    no other kind of output, and have none of the `names` that the command writes.
    """
    refuse_url(out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if kind in (kinds := output_kinds(out)):
        return
    if kinds:
        raise InputError(f"{out} holds {kinds[0]}, not {kind}. Choose another --out.")
    _refuse_inside(out, data)
    existing = [out / name for name in names if os.path.lexists(out / name)]
    if existing and kind not in output_kinds(
        out
    ):  # Another process of this command may have begun it.
        raise _foreign_file_error(existing[0], command, "--out")
