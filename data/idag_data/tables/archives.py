"""The limit on what a compressed file may unpack to."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

from idag_data.errors import InputError


def check_unpacked_size(path: Path, members: Iterable[zipfile.ZipInfo], limit: int) -> None:
    """Refuses from the archive's directory alone, before anything is unpacked."""
    if (size := sum(member.file_size for member in members)) > limit:
        raise InputError(
            f"{path} unpacks to {size / 2**30:,.1f} GiB, and the limit is {limit / 2**30:g} GiB."
        )
