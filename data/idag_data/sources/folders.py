"""Loads a folder of images, laid out as `domain/class/image`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Part
from idag_data.errors import InputError, listed
from idag_data.images.files import (
    check_images,
    files_under,
    images_under,
    is_hidden,
    is_image,
    is_link_loop,
)
from idag_data.options import Options
from idag_data.sources.split_folders import Folder, FolderRole, folder_roles
from idag_data.tables.labels import build_dataset
from idag_data.tables.names import name_key

_MAX_FILES_NAMED = 50
_WORDS_LIKE_BLANKS = {"na", "null"}  # As folders they are classes: a syllable, or no object.


class Entry(NamedTuple):
    """Holds an image file's path and the names that it is filed under."""

    path: Path
    label: str
    domain: str


def subfolders(folder: Path) -> list[Path]:
    """Lists a folder's subfolders, without hidden ones and link loops."""
    folders = (path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))
    return sorted(path for path in folders if not is_link_loop(path))


def _loose_images(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_image(path) and not path.is_dir())


def class_entries(folder: Path, domain: str) -> list[Entry]:
    """Lists one domain's images, each labelled with the subfolder that it is in."""
    return [
        Entry(path, sub.name, domain) for sub in subfolders(folder) for path in images_under(sub)
    ]


def _keys_shared_by_siblings(folders: Iterable[tuple[object, str]]) -> set[str]:
    """Returns the `name_key`s that two sibling folders share, given (parent, name) pairs."""
    spellings = defaultdict(set)
    for parent, name in set(folders):
        spellings[parent, name_key(name)].add(name)
    return {key for (_, key), names in spellings.items() if len(names) > 1}


def image_dataset(
    entries: Sequence[Entry],
    options: Options,
    training: bool,
    notices: Iterable[str] = (),
    *,
    numbers: NDArray[np.floating] | None = None,
    parts: NDArray[np.int8] | None = None,
    are_folders: bool = False,
) -> Dataset:
    """Checks every file, and builds a data set whose domains share one list of classes.

    `numbers` holds the labels as numbers, and `parts` the data's own split. If the names
    `are_folders`, sibling folders are different classes or domains however alike they are spelled.
    """
    notes = list(notices)
    paths = [entry.path for entry in entries]
    files, problems = check_images(paths, options.image_size, options.as_released)
    if problems:
        named = "\n  ".join(list(problems.values())[:_MAX_FILES_NAMED])
        count = f"{len(problems):,} of {len(entries):,} images"
        if not options.skip_unreadable:
            raise InputError(
                f"{count} cannot be read:\n  {named}\nFix them, or pass --skip-unreadable."
            )
        if len(problems) == len(entries):
            raise InputError(f"{count} cannot be read, which leaves none:\n  {named}")
        notes.append(f"Skipped {count}, which cannot be read:\n  {named}")
    kept = np.array([row for row in range(len(entries)) if row not in problems], int)
    labels, domains = ([getattr(entries[row], key) for row in kept] for key in ("label", "domain"))
    if are_folders and not _WORDS_LIKE_BLANKS.isdisjoint(labels):
        options = replace(options, keep=(*options.keep, "y"))
    siblings = entries if are_folders else ()
    return build_dataset(
        files[kept],
        labels,
        domains,
        options,
        training,
        notes,
        None if numbers is None else numbers[kept],
        None if parts is None else parts[kept],
        exact=_keys_shared_by_siblings((entry.domain, entry.label) for entry in siblings),
        exact_domains=_keys_shared_by_siblings((None, entry.domain) for entry in siblings),
    )


def _images_by_folder(root: Path, options: Options) -> tuple[dict[Folder, list[Path]], list[str]]:
    """Lists the images under `root` by folder. A broken link may hide many, so it is an error."""
    images, broken = defaultdict(list), []
    for path in sorted(files_under(root)):
        if is_image(path):
            images[path.parts[len(root.parts) : -1]].append(path)
        elif not (path.suffix or path.exists() or options.as_released):
            broken.append(path)
    problem = f"These links lead nowhere: {listed(broken)}."
    if broken and not options.skip_unreadable:
        raise InputError(f"{problem} Fix them, or pass --skip-unreadable.")
    return images, [problem] if broken else []


def _is_archive_wrapper(root: Path) -> bool:
    """Tests whether `root` only holds the one folder that an archive unpacked into."""
    folders = subfolders(root)
    if len(folders) != 1 or not (inner := subfolders(folders[0])):
        return False
    return not any(map(_loose_images, [folders[0], *inner]))


def load_folder(root: Path, options: Options, training: bool) -> Dataset:
    """Loads images laid out as `domain/class/image`, or as `class/image` for one domain.

    Folders such as `train` and `test`, at any level, give a split. Above the classes of a single
    domain, they are the domains too.
    """
    if _is_archive_wrapper(root):
        return load_folder(subfolders(root)[0], options, training)
    images, notices = _images_by_folder(root, options)
    is_old = options.as_released
    roles = {f: FolderRole(f, None) for f in images} if is_old else folder_roles(root, images)
    depths = [len(roles[folder].names) for folder, paths in images.items() for _ in paths]
    depth = 1 if sum(level > 1 for level in depths) < depths.count(1) else 2
    parts: dict[Entry, Part | None] = {}
    loose, only_domain = [], root.resolve().name
    first_folders: dict[tuple[object, ...], Folder] = {}
    for folder, paths in images.items():
        names, part = roles[folder]
        if len(names) < depth:
            loose += paths
            continue
        below = (root.joinpath(*folder[: level + 1]) for level in range(depth, len(folder)))
        if is_old and any(path.is_symlink() for path in below):
            continue
        target = names[:depth], part, paths[0].parent.resolve()
        if first_folders.setdefault(target, folder) == folder:  # Two links to a folder count once.
            domain = folder[0] if folder[0] != names[0] else only_domain
            label, domain = names[depth - 1], names[0] if depth == 2 else domain
            parts |= {Entry(path, label, domain): part for path in paths}
    if not (entries := sorted(parts)):
        raise InputError(f"{root} holds no images laid out as domain/class/image.")
    used = {entry.path.parts[len(root.parts)] for entry in entries}
    empty = [folder for folder in subfolders(root) if depth == 2 and folder.name not in used]
    notices += [f"{folder} holds no images in class folders." for folder in empty]
    if loose:
        notices.append(f"Left out images that are in no class folder: {listed(sorted(loose))}.")
    part_numbers = np.array([parts[entry] or Part.TRAIN for entry in entries], np.int8)
    split = part_numbers if part_numbers.any() else None
    return image_dataset(entries, options, training, notices, parts=split, are_folders=not is_old)
