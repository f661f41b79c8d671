"""Folders of images: a user's own, and the benchmark sets as they are distributed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Part
from idag_data.errors import InputError, fold, listed
from idag_data.images.files import (
    check_images,
    files_under,
    images_under,
    is_hidden,
    is_image,
    leads_back,
)
from idag_data.options import Options
from idag_data.sources.split_folders import Folder, Place, places_of
from idag_data.tables.labels import labelled
from idag_data.tables.names import name_key

_MOST_FILES_NAMED = 50
_WORDS_LIKE_BLANKS = {"na", "null"}  # As folders they are classes: a syllable, or no object.


class Entry(NamedTuple):
    """Holds an image file's path and the names that it is filed under."""

    path: Path
    label: str
    domain: str


def _subfolders(folder: Path) -> list[Path]:
    folders = (path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))
    return sorted(path for path in folders if not leads_back(path))


def _loose_images(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_image(path) and not path.is_dir())


def _entries(folder: Path, domain: str) -> list[Entry]:
    return [
        Entry(path, sub.name, domain) for sub in _subfolders(folder) for path in images_under(sub)
    ]


def _side_by_side(folders: Iterable[tuple[object, str]]) -> set[str]:
    """Takes folders as their parent and name. Gives the keys of names that two siblings share."""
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
    """Checks every file, and gives all domains one list of classes.

    `numbers` are the entries' labels as numbers, and `parts` their places in a given split. If the
    names `are_folders`, those that lie side by side are different, however alike they are spelled.
    """
    notes = list(notices)
    paths = [entry.path for entry in entries]
    files, problems = check_images(paths, options.image_size, options.as_released)
    if problems:
        named = "\n  ".join(list(problems.values())[:_MOST_FILES_NAMED])
        count = f"{len(problems):,} of {len(entries):,} images"
        if not options.skip_unreadable:
            raise InputError(
                f"{count} cannot be read:\n  {named}\nMend them, or pass --skip-unreadable."
            )
        if len(problems) == len(entries):
            raise InputError(f"{count} cannot be read, which leaves none:\n  {named}")
        notes.append(f"Skipped {count}, which cannot be read:\n  {named}")
    kept = np.array([row for row in range(len(entries)) if row not in problems], int)
    labels, domains = ([getattr(entries[row], key) for row in kept] for key in ("label", "domain"))
    if are_folders and not _WORDS_LIKE_BLANKS.isdisjoint(labels):
        options = replace(options, keep=(*options.keep, "y"))
    siblings = entries if are_folders else ()
    return labelled(
        files[kept],
        labels,
        domains,
        options,
        numbers=None if numbers is None else numbers[kept],
        parts=None if parts is None else parts[kept],
        notices=notes,
        training=training,
        exact=_side_by_side((entry.domain, entry.label) for entry in siblings),
        exact_domains=_side_by_side((None, entry.domain) for entry in siblings),
    )


def _images_by_folder(root: Path, options: Options) -> tuple[dict[Folder, list[Path]], list[str]]:
    """Lists the images under `root`. A link to nothing may stand for many, so it is refused."""
    images, broken = defaultdict(list), []
    for path in sorted(files_under(root)):
        if is_image(path):
            images[path.parts[len(root.parts) : -1]].append(path)
        elif not (path.suffix or path.exists() or options.as_released):
            broken.append(path)
    problem = f"These links lead nowhere: {listed(broken)}."
    if broken and not options.skip_unreadable:
        raise InputError(f"{problem} Mend them, or pass --skip-unreadable.")
    return images, [problem] if broken else []


def _is_wrapping(root: Path) -> bool:
    """Tests for an archive's folder around the domains."""
    folders = _subfolders(root)
    if len(folders) != 1 or not (inner := _subfolders(folders[0])):
        return False
    return not any(map(_loose_images, [folders[0], *inner]))


def load_folder(root: Path, options: Options, training: bool) -> Dataset:
    """Loads images laid out as `domain/class/image`, or as `class/image` for one domain.

    Folders such as `train` and `test`, at any level, give a split. Above the classes of a single
    domain, they are the domains too.
    """
    if _is_wrapping(root):
        return load_folder(_subfolders(root)[0], options, training)
    images, notices = _images_by_folder(root, options)
    places = {f: Place(f, None) for f in images} if options.as_released else places_of(root, images)
    depths = [len(places[folder].names) for folder, paths in images.items() for _ in paths]
    depth = 1 if sum(each > 1 for each in depths) < depths.count(1) else 2
    parts: dict[Entry, Part | None] = {}
    loose, only_domain = [], root.resolve().name
    first_ways: dict[tuple[object, ...], Folder] = {}
    for folder, paths in images.items():
        names, part = places[folder]
        if len(names) < depth:
            loose += paths
            continue
        below = (root.joinpath(*folder[: each + 1]) for each in range(depth, len(folder)))
        if options.as_released and any(path.is_symlink() for path in below):
            continue
        if (
            first_ways.setdefault((names[:depth], part, paths[0].parent.resolve()), folder)
            == folder
        ):
            domain = folder[0] if folder[0] != names[0] else only_domain
            label, domain = names[depth - 1], names[0] if depth == 2 else domain
            parts |= {Entry(path, label, domain): part for path in paths}
    if not (entries := sorted(parts)):
        raise InputError(f"{root} holds no images laid out as domain/class/image.")
    used = {entry.path.parts[len(root.parts)] for entry in entries}
    empty = [folder for folder in _subfolders(root) if depth == 2 and folder.name not in used]
    notices += [f"{folder} holds no images in class folders." for folder in empty]
    if loose:
        notices.append(f"Left out images that are in no class folder: {listed(sorted(loose))}.")
    given = np.array([parts[entry] or Part.TRAIN for entry in entries], np.int8)
    return image_dataset(
        entries,
        options,
        training,
        notices,
        parts=given if given.any() else None,
        are_folders=not options.as_released,
    )


class Benchmark(NamedTuple):
    """Describes a benchmark: what to fetch, and each domain's name and other folder names."""

    source: str
    domains: tuple[tuple[str, ...], ...]


BENCHMARKS = {
    "pacs": Benchmark(
        "PACS (Li, Yang, Song and Hospedales, 2017)",
        (("art_painting",), ("cartoon",), ("photo",), ("sketch",)),
    ),
    "vlcs": Benchmark(
        "VLCS (Fang, Xu and Rockmore, 2013)",
        (("Caltech101", "CALTECH"), ("LabelMe",), ("SUN09", "SUN"), ("VOC2007", "PASCAL")),
    ),
    "office-home": Benchmark(
        "Office-Home (Venkateswara, Eusebio, Chakraborty and Panchanathan, 2017)",
        (("Art",), ("Clipart",), ("Product",), ("Real World", "RealWorld")),
    ),
    "domain-net": Benchmark(
        "the six archives of DomainNet (Peng and others, 2019)",
        (("clipart",), ("infograph",), ("painting",), ("quickdraw",), ("real",), ("sketch",)),
    ),
}


def places(options: Options) -> Iterator[Path]:
    """Yields where a named set may be: `data_dir`, and up to two folders below it."""
    root = None if options.data_dir is None else Path(options.data_dir).expanduser()
    level = [root] if root and root.is_dir() else []
    yield from level
    for _ in range(2):
        level = [sub for parent in level for sub in _subfolders(parent)]
        yield from level


def _benchmark_entries(folder: Path, domain: str) -> list[Entry]:
    """Lists a domain's images. Of VLCS's first release it reads only `full` and `test`.

    Its `train` and `crossval` folders repeat `full`.
    """
    parts = [folder / "full", folder / "test"] if (folder / "full").is_dir() else [folder]
    return [entry for part in parts if part.is_dir() for entry in _entries(part, domain)]


def domain_entries(place: Path, domains: Sequence[tuple[str, ...]]) -> list[Entry]:
    """Lists the images if each domain has a folder in `place`, under any of its names."""
    present = {fold(folder.name): folder for folder in _subfolders(place)}
    found = {
        names[0]: present[fold(spelling)]
        for names in domains
        for spelling in names
        if fold(spelling) in present
    }
    if len(found) < len(domains):
        return []
    return [entry for domain, own in found.items() for entry in _benchmark_entries(own, domain)]


def absent(name: str, options: Options) -> str:
    """Begins the message for a named set that was not found."""
    where = (
        f"in {Path(options.data_dir).expanduser()}" if options.data_dir else "downloaded for you"
    )
    return f"{name} is not {where}."


def load_benchmark(name: str, options: Options, training: bool) -> Dataset:
    benchmark = BENCHMARKS[name]
    for place in places(options):
        if entries := domain_entries(place, benchmark.domains):
            return image_dataset(entries, options, training)
    raise InputError(
        f"{absent(name, options)} Get {benchmark.source}, unpack it so that the folders "
        f"{listed(names[0] for names in benchmark.domains)} lie side by side, and pass their "
        "parent as --data-dir."
    )
