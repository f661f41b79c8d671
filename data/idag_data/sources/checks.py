"""Warnings about a data set, and the digests by which a run recognises its data."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from idag_data.dataset import Dataset, Rows
from idag_data.errors import listed
from idag_data.images.files import ImageFiles
from idag_data.pipeline.nested import NestedRows, leaves, structure_of
from idag_data.tables.checks import MOST_DOMAINS_NAMED, table_warnings
from idag_data.tables.formats import TableRows

_MAX_SHARE_GAP = 0.3


def class_counts(dataset: Dataset) -> NDArray[np.integer]:
    """Counts the examples of each class in each domain, as [domain, class]."""
    size = len(dataset.classes)
    return np.array([np.bincount(domain.y, minlength=size) for domain in dataset.domains.values()])


def _class_warnings(dataset: Dataset) -> Iterator[str]:
    counts, names = class_counts(dataset), list(dataset.domains)
    lacking = [name for name, row in zip(names, counts, strict=True) if not row.all()]
    if is_many := len(lacking) > MOST_DOMAINS_NAMED:
        yield f"{len(lacking):,} domains have no example of some class: {listed(lacking)}."
    for name, row in () if is_many else zip(names, counts, strict=True):
        if absent := [dataset.classes[index] for index in np.flatnonzero(row == 0)]:
            yield f"Domain {name} has no example of class {listed(absent)}."
    shares = counts / counts.sum(axis=1, keepdims=True)
    gaps = np.ptp(shares, axis=0)
    widest = len(gaps) - 1 - int(np.argmax(gaps[::-1].round(6)))
    if gaps[widest] > _MAX_SHARE_GAP:
        share = shares[:, widest]
        yield (
            f"Class shares differ widely: {dataset.classes[widest]} is {share.min():.0%} of "
            f"{names[share.argmin()]} and {share.max():.0%} of {names[share.argmax()]}. Accuracy "
            "will mislead, so read the balanced accuracy and the AUC."
        )


def dataset_warnings(dataset: Dataset) -> list[str]:
    """Lists the source's notices, and anything odd about the classes, columns and files."""
    warnings = [*dataset.notices, *(_class_warnings(dataset) if dataset.classes else ())]
    inputs = {name: examples.x for name, examples in dataset.domains.items()}
    if frames := {name: x.frame for name, x in inputs.items() if isinstance(x, TableRows)}:
        warnings += table_warnings(frames)
    if files := [x for x in inputs.values() if isinstance(x, ImageFiles)]:
        repeats = pd.Series(np.concatenate([x.digests for x in files])).duplicated()
        if repeats.any():
            first = np.concatenate([x.paths for x in files])[repeats][0]
            warnings.append(f"{repeats.sum():,} images duplicate another file, such as {first}.")
    return warnings


def content_bytes(x: Rows) -> Any:
    """Returns bytes that identify these inputs, for hashing."""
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
        digest.update(content_bytes(examples.x))
        digest.update(examples.y.tobytes())
        if examples.parts is not None:
            digest.update(examples.parts.tobytes())
    return digest.hexdigest()


def views_fingerprint(dataset: Dataset) -> str:
    """Computes a digest of the views, in the order in which each domain has them."""
    digest = hashlib.sha256()
    for examples in dataset.domains.values():
        for view in examples.views.values():
            digest.update(content_bytes(view))
    return digest.hexdigest()
