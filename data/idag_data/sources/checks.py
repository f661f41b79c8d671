"""What a user should know about their data before training on it."""

import hashlib
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Rows
from idag_data.errors import listed
from idag_data.images.files import ImageFiles
from idag_data.pipeline.nested import NestedRows, leaves
from idag_data.pipeline.structure import structure_of
from idag_data.tables.checks import MOST_DOMAINS_NAMED, table_warnings
from idag_data.tables.source import TableRows

_WIDEST_GAP_IN_SHARES = 0.3


def class_counts(dataset: Dataset) -> NDArray[np.integer]:
    """Counts the examples of each class in each domain, as [domain, class]."""
    size = len(dataset.classes)
    return np.array([np.bincount(each.y, minlength=size) for each in dataset.domains.values()])


def _class_warnings(dataset: Dataset) -> Iterator[str]:
    counts, names = class_counts(dataset), list(dataset.domains)
    lacking = [name for name, own in zip(names, counts, strict=True) if not own.all()]
    if is_many := len(lacking) > MOST_DOMAINS_NAMED:
        yield f"{len(lacking):,} domains have no example of some class: {listed(lacking)}."
    for name, own in () if is_many else zip(names, counts, strict=True):
        if absent := [dataset.classes[index] for index in np.flatnonzero(own == 0)]:
            yield f"Domain {name} has no example of class {listed(absent)}."
    shares = counts / counts.sum(axis=1, keepdims=True)
    gaps = np.ptp(shares, axis=0)
    widest = len(gaps) - 1 - int(np.argmax(gaps[::-1].round(6)))
    if gaps[widest] > _WIDEST_GAP_IN_SHARES:
        share = shares[:, widest]
        yield (
            f"Class shares differ widely: {dataset.classes[widest]} is {share.min():.0%} of "
            f"{names[share.argmin()]} and {share.max():.0%} of {names[share.argmax()]}. Accuracy "
            "will mislead, so read the balanced accuracy and the AUC."
        )


def warnings_about(dataset: Dataset) -> list[str]:
    """Lists the source's notices, and anything odd about the classes, columns and files."""
    found = [*dataset.notices, *(_class_warnings(dataset) if dataset.classes else ())]
    inputs = {name: examples.x for name, examples in dataset.domains.items()}
    if frames := {name: x.frame for name, x in inputs.items() if isinstance(x, TableRows)}:
        found += table_warnings(frames)
    if files := [x for x in inputs.values() if isinstance(x, ImageFiles)]:
        repeats = pd.Series(np.concatenate([x.digests for x in files])).duplicated()
        if repeats.any():
            first = np.concatenate([x.paths for x in files])[repeats][0]
            found.append(f"{repeats.sum():,} images duplicate another file, such as {first}.")
    return found


def content(x: Rows) -> bytes | NDArray[np.generic]:
    if isinstance(x, ImageFiles):
        return "".join(x.digests).encode()
    if isinstance(x, TableRows):
        return x.frame.to_csv(index=False, header=False, lineterminator="\n").encode()
    if isinstance(x, NestedRows):
        digest = hashlib.sha256(repr(structure_of(x.tree)).encode())
        for leaf in leaves(x.tree):
            digest.update(np.ascontiguousarray(leaf).data)
        return digest.digest()
    return np.ascontiguousarray(x)


def fingerprint(dataset: Dataset) -> str:
    """Computes a digest of the examples and their labels and parts, wherever they are stored."""
    digest = hashlib.sha256(repr((list(dataset.domains), dataset.classes)).encode())
    for examples in dataset.domains.values():
        digest.update(content(examples.x))  # type: ignore[arg-type]
        digest.update(examples.y.tobytes())
        if examples.parts is not None:
            digest.update(examples.parts.tobytes())
    return digest.hexdigest()


def views_fingerprint(dataset: Dataset) -> str:
    """Computes a digest of the views, in the order in which each domain has them."""
    digest = hashlib.sha256()
    for examples in dataset.domains.values():
        for view in examples.views.values():
            digest.update(content(view))  # type: ignore[arg-type]
    return digest.hexdigest()
