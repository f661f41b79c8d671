"""Adds a folder of views to a data set."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from idag_data.dataset import Dataset
from idag_data.errors import InputError, listed
from idag_data.views.learned import LearnedViews
from idag_data.views.paired import paired_views


def with_views(
    dataset: Dataset, folder: Path, train_domains: Sequence[str], test_domain: str | None
) -> Dataset:
    """Gives the training domains the views in `folder`, beside any that they have."""
    learned = LearnedViews(folder)
    notices: tuple[str, ...] = ()
    if learned.manifest.exists():
        found = learned.read(dataset, train_domains, test_domain)
    else:
        found, notices = paired_views(folder, dataset, train_domains, test_domain)
    if lacking := [name for name in train_domains if not found.get(name)]:
        raise InputError(f"{folder} has no views of the training domain {listed(lacking)}.")
    domains = dict(dataset.domains)
    for name in train_domains:
        views, masks = dict(domains[name].views), dict(domains[name].view_masks)
        for look, (rows, present) in found[name].items():
            views[f"{folder}/{look}"], masks[f"{folder}/{look}"] = rows, present
        domains[name] = dataclasses.replace(domains[name], views=views, view_masks=masks)
    return dataclasses.replace(dataset, domains=domains, notices=(*dataset.notices, *notices))
