"""The specs: all that the command, the sweeps and the reports know of a method."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from idag_jax.core.config import ErmConfig
from idag_jax.core.contract import Algorithm, Solver, State

KINDS_OF_DATA = ("table", "images", "frozen", "fine-tuned")
FROZEN_BOTTLENECK = 512
"""The width that trains behind a frozen backbone, for a method that acts on features."""
TRAINS_FEATURES = {"frozen": {"bottleneck": FROZEN_BOTTLENECK}}
"""The `defaults` of such a method."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Component:
    """A part of a model that has settings of its own. `AlgorithmSpec` describes the fields."""

    name: str
    factory: Callable[..., Any]
    config: type = ErmConfig
    section: str = ""
    unread: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    search: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "section", self.section or self.name.lower().replace("-", "_"))
        if not dataclasses.is_dataclass(self.config) or self.config.__hash__ is None:
            raise TypeError(f"The config of {self.name} must be a frozen dataclass.")
        for kind in KINDS_OF_DATA:
            named = for_kind(self.defaults, kind) | for_kind(self.search, kind)
            if unknown := sorted(named.keys() - self.fields):
                raise ValueError(f"{self.name} does not read a setting {unknown[0]!r}.")

    @property
    def fields(self) -> list[str]:
        """The names of the settings that it reads."""
        names = (declared.name for declared in dataclasses.fields(self.config))
        return [name for name in names if name not in self.unread]

    def keyed(self, table: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """Returns the entries of `defaults` or `search` for a kind of data, as `SECTION.FIELD`."""
        return {f"{self.section}.{name}": v for name, v in for_kind(table, kind).items()}


def for_kind(table: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Returns a table's common entries, with those for one kind of data laid over them."""
    common = {name: value for name, value in table.items() if name not in KINDS_OF_DATA}
    return common | dict(table.get(kind, {}))


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSpec(Component):
    """What the command reads from either kind of spec. `AlgorithmSpec` describes the fields."""

    batchable: bool = False
    least_batch_size: int = 1
    graph: Callable[[State], tuple[Any, ...]] | None = None
    children: Callable[[State], tuple[Any, bool]] | None = None
    report: Callable[[State, list[str]], dict[str, Any]] | None = None
    view_loss: Component | None = None
    run_defaults: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class AlgorithmSpec(ModelSpec):
    """Describes an algorithm, so that it can be trained, searched and reported by name.

    Give one to `idag train --algorithm FILE.py:NAME` or to `idag_bench.train`. Calling a spec
    builds the algorithm, with the arguments of `idag_jax.idag`.

    Attributes:
        name: What tables and results call it.
        factory: Builds it: `factory(backbone, *, task, config, optimizer, extra_losses, ...)`.
        config: A frozen dataclass with a default for each field. Its fields are the settings.
        section: The prefix of its settings, as in `SECTION.FIELD`. By default, the name.
        unread: Fields of `config` that it ignores. They are refused as settings.
        defaults: Values by field, in place of the config's own. A value may be a function of the
            number of steps in an epoch. Under the key "table", "images", "frozen" or
            "fine-tuned", a mapping holds those for that kind of data alone.
        search: What a sweep draws, laid out like `defaults`. A value is a list,
            "uniform(LOW, HIGH)" or "log10(LOW, HIGH)".
        batchable: True if it reads its `float` settings from `state.hyper` alone. Trials that
            differ only in those then share one compiled program.
        least_batch_size: The fewest examples from each domain that a step needs.
        graph: If it learns one, `graph(state)` gives the [n, n] adjacency matrix, with the label
            last, and the [n − 1] mask on the features; and optionally True, if the nodes are the
            inputs. Runs then summarise and draw them.
        children: If it looks for the label's children, `children(state)` gives them as
            `invariance.Children`, and True if they are directions in the inputs, as opposed to a
            network's features. Runs then report them, and `idag explain` draws them.
        report: `report(state, columns)` gives a dictionary for `result.json`, where it goes under
            the section's name. `columns` names a table's inputs. Its "summary" is printed.
        view_loss: The term that it adds for views, if it needs them.
        run_defaults: Defaults for the run's other settings, such as `average_from` or
            `model.dropout`, laid out like `defaults`.

    Example:
        >>> spec = idag_jax.AlgorithmSpec(
        ...     name="wide-coral",
        ...     factory=idag_jax.coral,
        ...     config=idag_jax.CoralConfig,
        ...     defaults={"table": {"bottleneck": 128}},
        ...     search={"penalty_weight": "log10(-1, 1)"},
        ... )
        >>> spec(idag_jax.backbones.MLP((8,)), task=idag_jax.Classification(2)).task.num_classes
        2
    """

    def __call__(self, backbone: Any, *, task: Any, config: Any = None, **shared: Any) -> Algorithm:
        if self.view_loss:
            view_loss = self.view_loss.factory(task=task)
            shared["extra_losses"] = (view_loss, *shared.get("extra_losses", ()))
        return self.factory(backbone, task=task, config=config or self.config(), **shared)


@dataclass(frozen=True, kw_only=True, eq=False)
class SolverSpec(ModelSpec):
    """Describes a `Solver`, so that it can be fitted, searched and reported by name.

    It takes frozen features or a table, and has no backbone or optimiser. Its `factory` is called
    as `factory(task=..., config=..., class_embeddings=...)`. Its `name`, `config`, `section`,
    `unread`, `defaults`, `search`, `children` and `report` are as in an `AlgorithmSpec`.

    Attributes:
        needs_class_names: True if it cannot do without `class_embeddings`.
        takes_tables: True if it also takes a table. Its factory is then given `columns`, which
            numbers the column that each feature comes from.

    Example:
        >>> spec = idag_jax.SolverSpec(
        ...     name="strong-ridge",
        ...     factory=idag_jax.linear_probe,
        ...     config=idag_jax.ProbeConfig,
        ...     defaults={"ridge": 0.1},
        ... )
        >>> probe = spec(task=idag_jax.Classification(2))
        >>> probe.predict(idag_jax.fit(probe, [batch]).state, batch["x"][:, 0]).shape
        (8, 2)
    """

    needs_class_names: bool = False
    takes_tables: bool = False

    def __call__(self, *, task: Any, config: Any = None, **options: Any) -> Solver:
        return self.factory(task=task, config=config or self.config(), **options)
