"""Reading the JSON files that carry a `format_version`. docs/formats.md describes them."""

import json
from pathlib import Path
from typing import Any

from idag_data.errors import InputError


def read_versioned(path: Path, newest: int, key: str, kind: str) -> dict[str, Any]:
    """Reads a JSON file that must contain `key`, and checks its format version.

    `kind` names the expected folder in the error message, such as "a folder of views".
    """
    try:
        contents = json.loads(path.read_text(encoding="utf-8"))
        is_newer, _ = contents["format_version"] > newest, contents[key]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path.parent} is not {kind}: it has no such {path.name}.") from error
    if is_newer:
        raise InputError(f"{path.parent} needs a newer release of idag-jax.")
    return contents
