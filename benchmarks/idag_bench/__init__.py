"""The `idag` command and its Python functions: fit, train, sweep, report, explain, open a model."""

from typing import TYPE_CHECKING, Any

from idag_bench.api import explain, fit, load_run, report, sweep, train

if TYPE_CHECKING:
    from idag_bench.applied.estimators import DomainClassifier, DomainRegressor

__all__ = [
    "DomainClassifier",
    "DomainRegressor",
    "explain",
    "fit",
    "load_run",
    "report",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    """Imports the estimators at first use, since scikit-learn is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from idag_bench.applied import estimators

    return getattr(estimators, name)
