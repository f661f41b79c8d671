"""Parses background knowledge from the command line: edges, a true graph, kinds, experiments."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from idag_data import InputError
from idag_data.errors import choose
from idag_data.tables.cells import Cells
from idag_data.tables.reader import read_table
from idag_data.tables.variables import Variables
from idag_jax.dag.discovery.model.table import KINDS


def _variable(name: str, table: Variables) -> str:
    """Returns the column that `name` means. `COLUMN=VALUE` means its column too."""
    categories = table.values.select_dtypes("category")
    column_of = {f"{n}={level}": n for n in categories for level in categories[n].cat.categories}
    column_of = (column_of if "=" in name else {}) | {n: n for n in table.values}
    return column_of[choose(name, column_of, "variable")]


def read_edges(arguments: Sequence[str], table: Variables) -> list[tuple[str, str]]:
    """Parses edges written as CAUSE->EFFECT or CAUSE,EFFECT, where * stands for any variable."""
    edges = []
    for argument in arguments:
        ends = re.split("->|→" if re.search("->|→", argument) else "[,:]", argument)
        if len(ends) != 2:
            raise InputError(f"An edge is 'CAUSE->EFFECT', in quotes, not {argument!r}.")
        causes, effects = (
            list(table.values) if end.strip() == "*" else [_variable(end, table)] for end in ends
        )
        edges += [(cause, effect) for cause in causes for effect in effects if cause != effect]
    return edges


def read_graph(path: Path, table: Variables) -> np.ndarray:
    """Reads a known graph from a table with the columns cause and effect."""
    cells, names = Cells(read_table(path, ("cause", "effect")), path), list(table.values)
    graph = np.zeros((len(names), len(names)), bool)
    for ends in zip(*(cells.text(cells.find(key)) for key in ("effect", "cause")), strict=True):
        effect, cause = (names.index(_variable(end, table)) for end in ends)
        graph[effect, cause] = effect != cause
    return graph


def _split(argument: str, keys: Iterable[str], form: str) -> tuple[str, str]:
    """Splits KEY=VALUE, where either may hold an equals sign too."""
    positions = [match.start() for match in re.finditer("=", argument)]
    if not positions:
        raise InputError(f"Write {form}, not {argument!r}.")
    known = {key.casefold() for key in keys}
    at = max(positions, key=lambda index: argument[:index].strip().casefold() in known)
    return argument[:at], argument[at + 1 :]


def read_kinds(arguments: Sequence[str], table: Variables) -> dict[str, str]:
    """Parses COLUMN=KIND."""
    pairs = (_split(argument, table.values, "--kind COLUMN=KIND") for argument in arguments)
    return {_variable(name, table): choose(kind, KINDS, "kind") for name, kind in pairs}


def read_experiments(arguments: Sequence[str], table: Variables) -> dict[str, list[str]]:
    """Parses SITE=VARIABLE into the variables that an experiment set in each domain."""
    experiments: dict[str, list[str]] = {}
    for argument in arguments:
        if table.domains is None:
            raise InputError("--intervened needs --domain: the column that tells the sites apart.")
        sites = np.unique(table.domains).tolist()
        site, name = _split(argument, sites, "--intervened SITE=VARIABLE")
        experiments.setdefault(choose(site, sites, "domain"), []).append(_variable(name, table))
    return experiments
