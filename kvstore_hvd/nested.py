"""Walks values that are nested in lists, tuples and dicts. Anything else is a leaf."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (list, tuple)):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same form, in plain containers. `function` is given each leaf, followed by
    what the `others` have in its place."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, *matching) for matching in zip(tree, *others)]
        return tuple(items) if isinstance(tree, tuple) else items
    return function(tree, *others)
