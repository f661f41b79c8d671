"""Inputs that reach the model as they are: one array, or several in dicts, lists and tuples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


def map_leaves(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Applies a function to each array of a tree, and to its counterparts in the other trees.

    Mappings, lists and tuples are branches, None is an empty one, and anything else is a leaf.

    Example:
        >>> map_leaves(max, {"a": 1, "b": (5, 2)}, {"a": 3, "b": (4, 4)})
        {'a': 3, 'b': (5, 4)}
    """
    if isinstance(tree, Mapping):
        return {
            key: map_leaves(function, branch, *(other[key] for other in rest))
            for key, branch in tree.items()
        }
    if isinstance(tree, list | tuple):
        branches = [map_leaves(function, *each) for each in zip(tree, *rest, strict=True)]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return None if tree is None else function(tree, *rest)


def leaves(tree: Any) -> list[Any]:
    """Lists a tree's arrays, in the order in which `map_leaves` visits them."""
    arrays: list[Any] = []
    map_leaves(arrays.append, tree)
    return arrays


@dataclass(frozen=True, eq=False)
class NestedRows:
    """Holds inputs that reach the model with their structure and types, such as token ids.

    Attributes:
        tree: An array, or arrays in dicts, lists and tuples. Each is [rows, ...].

    Example:
        >>> ids = np.array([[5, 9, 0], [7, 0, 0]])
        >>> rows = NestedRows({"ids": ids, "attention": ids > 0})
        >>> len(rows), rows[1:].tree["ids"].tolist()
        (2, [[7, 0, 0]])
    """

    tree: Any

    def __len__(self) -> int:
        return len(leaves(self.tree)[0])

    def __getitem__(self, rows: Any, /) -> "NestedRows":
        return NestedRows(map_leaves(lambda leaf: leaf[rows], self.tree))
