"""What a sweep is asked to do: its methods, their settings and the space to search."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from idag_bench.settings.components import Components, components_of
from idag_bench.settings.config import checked_early
from idag_bench.settings.early import checked_names
from idag_bench.settings.parsing import Settings, build_config, checked, flatten, setting_types
from idag_bench.settings.registry import DEFAULT
from idag_bench.studies.sweeps.search import Space
from idag_data.errors import InputError, choose, listed

Rule = Literal["validation", "leave-one-domain-out", "last", "oracle"]
DiwaKind = Literal["uniform", "greedy"]


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """The `[sweep]` table."""

    draws: int = 20
    """How many settings each seed tries. The first is the defaults."""
    seeds: int = 3
    """How many seeds, counting from `seed`."""
    selection: Rule = "validation"
    """The rule that chooses among a seed's draws."""
    test_domains: tuple[str, ...] = ()
    """The domains to hold out. By default each in turn."""
    diwa: tuple[DiwaKind, ...] = ()
    """Each kind adds a row of averaged weights for every trained method."""
    same_network: bool = True
    """If false, each algorithm keeps the bottleneck that it has by default."""
    domainbed: bool = False
    """Follows DomainBed in its weights, defaults, search spaces, selection and error bars."""

    def __post_init__(self) -> None:
        if min(self.draws, self.seeds) < 1:
            raise ValueError("draws and seeds must be at least 1.")


@dataclass(frozen=True)
class SweepMethod:
    """An algorithm with its settings. It is one row of the sweep's table."""

    settings: Settings
    draws: int | None = None
    """The most draws that it gets."""
    single_domain: bool = False
    """Adds a row for each domain, in which that domain alone trains."""
    search: Space | None = None
    """The keys of the study's `search` that it reads. None means its default space."""


@dataclass(frozen=True)
class Study:
    """A sweep's methods and settings.

    A method's own settings override the common `settings`, and `overrides` override both.
    """

    settings: Settings = field(default_factory=dict)
    methods: dict[str, SweepMethod] = field(default_factory=dict)
    sweep: Settings = field(default_factory=dict)
    search: Space | None = None
    cyclegan: Settings = field(default_factory=dict)
    """The settings of `idag views`, for the view that is named `cyclegan`."""
    overrides: Settings = field(default_factory=dict)

    @property
    def config(self) -> SweepConfig:
        return build_config(self.sweep, SweepConfig)

    def with_algorithms(self, names: list[str]) -> "Study":
        """Returns the study with a method for each named algorithm.

        If one of them has a loss on views, such as RICE, the other trained ones get no views.
        """
        if not names and self.methods:
            return self
        common = self.settings | self.overrides
        has_default = common.get("frozen") or common.get("label")
        default: Any = common.pop("algorithm", has_default and DEFAULT)
        if not (names or default):
            raise InputError("Give --algorithm, once for each method, or [methods] in --config.")
        views, methods = common.pop("views", ()), {}
        names = [checked_names(common | {"algorithm": n})["algorithm"] for n in names or [default]]
        components = {name: _components(common | {"algorithm": name}) for name in names}
        specs = {parts.algorithm: name for name, parts in components.items()}
        any_needs_views = any(spec.view_loss for spec in specs)
        for spec, name in specs.items():
            parts = components[name]
            gets_views = views and (spec.view_loss or parts.solver or not any_needs_views)
            title = spec.name + ("+views" if gets_views and not spec.view_loss else "")
            for key, suffix in (("swad", "+swad"), ("average_from", "+average")):
                title += suffix if common.get(key) and parts.reads(key) else ""
            if title in methods:
                raise InputError(f"Two algorithms are called {spec.name}. Rename one.")
            own_views = {"views": views} if gets_views else {}
            methods[title] = SweepMethod({"algorithm": name} | own_views)
        return replace(self, settings=common, methods=methods, overrides={})

    def per_method(self) -> "Study":
        """Returns the study with each common setting and searched key in the methods that read it.

        A key that no method reads is refused.
        """
        methods, common = {}, self.settings | self.overrides
        unread = dict.fromkeys([*common, *(self.search or ())])
        for name, method in self.methods.items():
            settings = self.settings | method.settings | self.overrides
            parts = _components(settings)
            settings = {k: v for k, v in settings.items() if parts.reads(k) or k not in common}
            search = self.search and {
                choose(key.replace("-", "_"), parts.kinds, "key"): options
                for key, options in self.search.items()
                if parts.reads(key)
            }
            search = method.search if search is None else search
            methods[name] = replace(method, settings=parts.checked(settings), search=search)
            unread = {key: None for key in unread if not parts.reads(key)}
        if unread:
            try:
                parts.checked(unread)
            except InputError as error:
                raise InputError(f"No method here reads {listed(unread)}. {error}") from error
        return replace(self, settings={}, methods=methods, overrides={}, search=None)


def _components(settings: Settings) -> Components:
    return components_of(checked_names(settings))


def read_shard(text: str) -> tuple[int, int]:
    """Returns the index and the count of `--shard I/N`."""
    if (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)) and int(match[1]) < int(match[2]):
        return int(match[1]), int(match[2])
    raise InputError(f"--shard takes I/N with I from 0 to N−1, such as 0/4, not {text!r}.")


def pop_table(tables: Settings, name: str) -> Settings:
    """Removes the TOML table `[name]` and returns a copy of it, which is empty if there is none."""
    if not isinstance(table := tables.pop(name, {}), dict):
        raise InputError(f"{name} must be a table, written [{name}].")
    return dict(table)


def pop_subtables(tables: Settings, name: str) -> dict[str, Settings]:
    """Removes the TOML tables `[name.KEY]` and returns them by key."""
    parent = pop_table(tables, name)
    return {key: pop_table(parent, key) for key in list(parent)}


def _parse_method(table: Settings) -> SweepMethod:
    draws, single = table.pop("draws", None), table.pop("single_domain", False)
    draws = None if draws is None else build_config({"draws": draws}, SweepConfig).draws
    return SweepMethod(checked_early(flatten(table)), draws, single is True)


def parse_study(tables: Settings) -> Study:
    """Returns the study that a sweep's TOML file describes."""
    tables = dict(tables)
    return Study(
        search=flatten(pop_table(tables, "search")) if "search" in tables else None,
        methods={name: _parse_method(t) for name, t in pop_subtables(tables, "methods").items()},
        sweep=checked(pop_table(tables, "sweep"), setting_types(SweepConfig)),
        cyclegan=flatten(pop_table(tables, "views_learning")),
        settings=checked_early(flatten(tables)),
    )
