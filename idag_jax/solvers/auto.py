"""`auto`: the blend that does best on left-out training domains, for features or for a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import ArrayLike

from idag_jax.core.contract import Solver, State
from idag_jax.core.spec import SolverSpec
from idag_jax.core.tasks import Task
from idag_jax.solvers.linear import heads
from idag_jax.solvers.reports import children_of
from idag_jax.solvers.tables import model as tables


@dataclass(frozen=True, kw_only=True)
class AutoConfig:
    """Holds the settings of `auto`.

    Attributes:
        folds: With more training domains than this, they are left out in so many groups.
        keep_shortcuts: Whether the model may read the label's children: columns or directions that
            look like its effects, and whose strength differs between the training domains.
    """

    folds: int = 4
    keep_shortcuts: bool = False

    def __post_init__(self) -> None:
        if self.folds < 2:
            raise ValueError("folds must be at least 2.")


def auto(
    *,
    task: Task,
    config: AutoConfig | None = None,
    class_embeddings: ArrayLike | None = None,
    columns: Sequence[int] | None = None,
) -> Solver:
    """Blends the models that do best on left-out training domains, and refits them on all rows.

    On a backbone's features the candidates are the heads of `linear_probe`, also on whitened square
    roots of the features. With views they include RICE, and with `class_embeddings` zero-shot and
    heads pulled toward it. On a table they are the mean, linear models, networks and boosted trees.
    Either way, the label's children are left out first.

    Args:
        task: `Classification(n)` or `Regression()`. Standardise a regression's target.
        config: An `AutoConfig`, or None for the defaults.
        class_embeddings: [classes, features], from an image-text model. See `zero_shot`.
        columns: For a table, the number of the column that each feature comes from. The indicators
            of one category share a number; otherwise give `range(features)`. None for features.

    Returns:
        A `Solver` that is used like `linear_probe`'s.

    Example:
        >>> blend = idag_jax.auto(task=idag_jax.Classification(2), columns=range(5))
        >>> blend.predict(idag_jax.fit(blend, [batch]).state, batch["x"][:, 0]).shape
        (8, 2)
    """
    config = config or AutoConfig()
    if columns is None:
        probe = heads.ProbeConfig(folds=config.folds, keep_shortcuts=config.keep_shortcuts)
        return heads.blend_of_heads(task, probe, class_embeddings)
    return tables.blend_for_table(task, columns, config.folds, config.keep_shortcuts)


def _report(state: State, columns: list[str]) -> dict[str, Any]:
    if "heads" in state.extra:
        return heads.report(state, columns, "auto")
    return tables.report(state, columns)


SPEC = SolverSpec(
    name="auto",
    factory=auto,
    config=AutoConfig,
    takes_tables=True,
    children=children_of,
    report=_report,
)
