"""Locks an output folder for one writer. The lock ends with its process, even a killed one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from idag_bench.output.files import refuse_url
from idag_data.errors import InputError
from idag_jax.training import buckets, hosts, leases, locks


class BusyError(InputError):
    """Raised when another process is writing to the folder."""


@contextlib.contextmanager
def sole_writer(folder: Path, wait: bool = False) -> Iterator[None]:
    """Creates and locks the folder. If it was new and is still empty afterwards, it is removed.

    Raises:
        BusyError: If another process is writing to it, unless `wait` is set.
    """
    refuse_url(folder)
    if buckets.is_local_copy(folder):  # The bucket's lease is already held.
        yield
        return
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock_file = folder / ".lock"

    def refuse_file() -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give --out a folder.")

    hosts.run_on_all(refuse_file)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locks.writing_to(folder, lock_file, wait))
        except leases.LeaseHeldError as error:
            raise BusyError(f"{error} Wait, or choose another --out.") from error
        try:
            if not hosts.is_shared_folder(folder):
                raise InputError(f"The hosts do not share {folder}. Give --out a shared folder.")
            yield
        finally:
            held.close()
            with contextlib.suppress(OSError):
                if created and hosts.is_first() and list(folder.iterdir()) == [lock_file]:
                    lock_file.unlink()
                    for path in created:
                        path.rmdir()
