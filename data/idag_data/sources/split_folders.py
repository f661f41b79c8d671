"""Tells the folders called `train`, `val` and `test` from domains and classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from idag_data.dataset import Part
from idag_data.errors import InputError, fold, listed
from idag_data.tables.parts import WORDS

Folder = tuple[str, ...]
"""The names on the way from the data's folder to one inside it."""

_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(WORDS, key=len, reverse=True))})(?![a-z])")
_SUFFIX = re.compile(r"[ -]?(set|data|images)$")


class Place(NamedTuple):
    """Holds a folder's names without those of a split, and the part that those stand for."""

    names: Folder
    part: Part | None


def part_in(name: str) -> Part | None:
    """Finds the part that a name mentions, as `train2017` and `seg_test` do."""
    return WORDS[match[1]] if (match := _WORD.search(fold(name))) else None


def _parts_named(siblings: Collection[str]) -> dict[str, Part]:
    """Picks the names that are a part's word, or that differ from one another only in it."""
    alike = defaultdict[str, dict[str, Part]](dict)
    for name in siblings:
        if (part := part_in(name)) is not None:
            alike[_WORD.sub("*", fold(name), 1)][name] = part
    named = {n: WORDS[word] for n in siblings if (word := _SUFFIX.sub("", fold(n))) in WORDS}
    for group in alike.values():
        if Part.TRAIN in group.values() and len(set(group.values())) > 1:
            named |= group
    return named


def places_of(root: Path, folders: Iterable[Folder]) -> dict[Folder, Place]:
    """Reads the split from the folders that hold images.

    Folders are a split where all that lie side by side name parts. One such name among others is
    a class, as `train` is beside `bus`, unless it is `test` or `val` where no class can be. Beside
    domains, that is a domain of its part.
    """
    folders, inside = list(folders), defaultdict[Folder, set[str]](set)
    for folder in folders:
        for depth, name in enumerate(folder):
            inside[folder[:depth]].add(name)
    named = {parent: _parts_named(names) for parent, names in inside.items()}
    among_others = {
        (len(parent), name)
        for parent, own in named.items()
        for name in own
        if len(own) < len(inside[parent])
    }
    splits: dict[Folder, Part] = {}
    domains: dict[Folder, Part] = {}
    for parent, own in named.items():
        others = inside[parent] - own.keys()
        if others and len(set(own.values())) > 1:
            raise InputError(
                f"{root.joinpath(*parent)} has the folders {listed(sorted(own))} of a split beside "
                f"{listed(sorted(others))}, which no part names. Move those into a part or out of "
                "the data; or, if these are domains or classes, rename them."
            )
        for name, part in own.items():
            below = inside.get(folder := (*parent, name), set())
            if not others:
                if len(own) > 1 or (len(parent), name) not in among_others:
                    splits[folder] = part
            elif part != Part.TRAIN:
                if below & others or sum(part_in(each) is None for each in parent) >= 2:
                    splits[folder] = part
                elif below and not parent:
                    domains[folder] = part

    def place(folder: Folder) -> Place:
        way = [folder[: depth + 1] for depth in range(len(folder))]
        parts = [marked[step] for step in way for marked in (splits, domains) if step in marked]
        names = [step[-1] for step in way if step not in splits]
        if len(way) > 1 and way[0] in splits and folder[0] == folder[1] and len(names) > 1:
            names = names[names[0] == folder[0] :]  # An archive unpacked into its own name.
        return Place(tuple(names), Part.TEST if Part.TEST in parts else max(parts, default=None))

    return {folder: place(folder) for folder in folders}
