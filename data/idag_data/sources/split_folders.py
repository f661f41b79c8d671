"""Distinguishes split folders, such as `train`, `val` and `test`, from domains and classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from idag_data.dataset import Part
from idag_data.errors import InputError, fold, listed
from idag_data.tables.parts import WORDS

Folder = tuple[str, ...]
"""A path below the data's folder, as its components."""

_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(WORDS, key=len, reverse=True))})(?![a-z])")
_SUFFIX = re.compile(r"[ -]?(set|data|images)$")


class FolderRole(NamedTuple):
    """Holds a folder's path without its split folders, and the part that those stand for."""

    names: Folder
    part: Part | None


def part_in(name: str) -> Part | None:
    """Finds the part that a name mentions, as `train2017` and `seg_test` do."""
    return WORDS[match[1]] if (match := _WORD.search(fold(name))) else None


def _parts_named(siblings: Collection[str]) -> dict[str, Part]:
    """Returns the siblings that are named for a part, or that differ only in such a word."""
    by_pattern = defaultdict[str, dict[str, Part]](dict)
    for name in siblings:
        if (part := part_in(name)) is not None:
            by_pattern[_WORD.sub("*", fold(name), 1)][name] = part
    named = {n: WORDS[word] for n in siblings if (word := _SUFFIX.sub("", fold(n))) in WORDS}
    for group in by_pattern.values():
        if Part.TRAIN in group.values() and len(set(group.values())) > 1:
            named |= group
    return named


def folder_roles(root: Path, folders: Iterable[Folder]) -> dict[Folder, FolderRole]:
    """Reads the split from the paths of the folders that hold images.

    Sibling folders are a split if all of them name parts. One such name among others is a class, as
    `train` is beside `bus`, unless it is `test` or `val` at a level that cannot hold classes.
    Beside domains, that is a domain whose examples all belong to that part.
    """
    folders, children = list(folders), defaultdict[Folder, set[str]](set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    named = {parent: _parts_named(names) for parent, names in children.items()}
    among_others = {
        (len(parent), name)
        for parent, marked in named.items()
        for name in marked
        if len(marked) < len(children[parent])
    }
    splits: dict[Folder, Part] = {}
    domains: dict[Folder, Part] = {}
    for parent, marked in named.items():
        others = children[parent] - marked.keys()
        if others and len(set(marked.values())) > 1:
            raise InputError(
                f"{root.joinpath(*parent)} has the folders {listed(sorted(marked))} of a split "
                f"beside {listed(sorted(others))}, which name no part. Move those into a part or "
                "out of the data; or, if these are domains or classes, rename them."
            )
        for name, part in marked.items():
            below = children.get(folder := (*parent, name), set())
            if not others:
                if len(marked) > 1 or (len(parent), name) not in among_others:
                    splits[folder] = part
            elif part != Part.TRAIN:
                if below & others or sum(part_in(above) is None for above in parent) >= 2:
                    splits[folder] = part
                elif below and not parent:
                    domains[folder] = part

    def role(folder: Folder) -> FolderRole:
        path = [folder[: depth + 1] for depth in range(len(folder))]
        parts = [marks[step] for step in path for marks in (splits, domains) if step in marks]
        names = [step[-1] for step in path if step not in splits]
        if len(path) > 1 and path[0] in splits and folder[0] == folder[1] and len(names) > 1:
            names = names[names[0] == folder[0] :]  # An archive unpacked into its own name.
        part = Part.TEST if Part.TEST in parts else max(parts, default=None)
        return FolderRole(tuple(names), part)

    return {folder: role(folder) for folder in folders}
