"""Reads from a metric's source what its methods do to its attributes.

The ranks' values of an attribute may be added only if `update` does nothing but add to it. The
values cannot show that, since a running maximum grows just as a sum does. Running `update` again
could, but that needs the batches and repeats its side effects. So the code itself is read. What is
not plainly an addition counts as some other use, so a doubt ends in a refusal.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_HARMLESS = "shape", "dtype", "context", "ctx", "device"


@dataclass
class AttributeUses:
    """The names of a metric's attributes, by what a method and those that it calls do to them."""

    added: set[str] = field(default_factory=set)
    updated: set[str] = field(default_factory=set)  # by their `update`, which adds to a Counter
    appended: set[str] = field(default_factory=set)  # those of `added`, outside any loop
    assigned: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    has_source: bool = True


@functools.lru_cache(maxsize=256)
def uses(classes: tuple[type, ...], method: str) -> AttributeUses:
    """`classes` are those whose code is read, in the order in which Python looks up a method."""
    found, seen, waiting = AttributeUses(), {method}, [method]
    while waiting:
        name = waiting.pop()
        for kind in (kind for kind in classes if name in vars(kind)):
            function = _function(vars(kind)[name])
            if function is None:
                break
            tree = _parse(function)
            if tree is None:
                found.has_source = False
                break
            _note_uses(tree, kind.__name__, found)
            called = (found.read | found.assigned) - seen
            seen |= called
            waiting += called
            # Unless it names itself, as in super().update(), the base class's method does not run.
            if not any(getattr(node, "attr", None) == name for node in ast.walk(tree)):
                break
    return found


def _function(member: Any) -> Any:
    function: Any = member.fget if isinstance(member, property) else member
    function = inspect.unwrap(function)
    is_method = inspect.isfunction(function) and not isinstance(member, (staticmethod, classmethod))
    return function if is_method else None


def _parse(function: Any) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(function)
        module = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    return next((node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)), None)


def _note_uses(tree: ast.FunctionDef, owner: str, found: AttributeUses) -> None:
    own = [argument.arg for argument in (*tree.args.posonlyargs, *tree.args.args)][:1]
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    added = {_root(place) for node in ast.walk(tree) for place in _places_added_to(node)}
    loops = (node for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While)))
    in_loops = {node for loop in loops for node in ast.walk(loop)}
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in own):
            continue
        name = re.sub(r"^__(?!.*__$)", f"_{owner.lstrip('_')}__", node.attr)  # as Python does
        outer: ast.AST = node
        while isinstance(parents[outer], ast.Subscript) and _root(parents[outer]) is node:
            outer = parents[outer]
        member = getattr(parents[outer], "attr", None)
        if node in added:
            found.added.add(name)
            if member == "append" and node not in in_loops:
                found.appended.add(name)
        elif not isinstance(getattr(outer, "ctx", None), ast.Load):
            found.assigned.add(name)
        elif member == "update":
            found.updated.add(name)
        elif member not in _HARMLESS:
            found.read.add(name)


def _places_added_to(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.AugAssign) and isinstance(node.op, (ast.Add, ast.Sub)):
        yield node.target
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in ("append", "extend"):
            yield node.func.value
        elif ast.unparse(node.func).endswith("add.at"):
            yield from node.args[:1]
    elif isinstance(node, ast.Assign) and len(node.targets) == 1:
        pairs = [(node.targets[0], node.value)]
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
            pairs = list(zip(node.targets[0].elts, node.value.elts))
        for target, value in pairs:
            old = [term for term in _terms(value) if _is_value_of(term, target)]
            if len(old) == 1:
                yield from (target, old[0])


def _terms(node: ast.expr) -> list[ast.expr]:
    """Those that a sum takes with a plus sign."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _terms(node.left) + _terms(node.right)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        return _terms(node.left)
    return [node]


def _is_value_of(term: ast.expr, target: ast.expr) -> bool:
    forms = [ast.unparse(target)]
    if isinstance(target, ast.Subscript):
        table, key = ast.unparse(target.value), ast.unparse(target.slice)
        forms += [f"{table}.get({key}, {zero})" for zero in (0, 0.0)]
    return ast.unparse(term) in forms


def _root(place: ast.AST) -> ast.AST:
    """The `self.counts` of `self.counts[key]`, or of `self.counts.get(key, 0)`."""
    if isinstance(place, ast.Subscript):
        return _root(place.value)
    called = place.func if isinstance(place, ast.Call) else None
    if isinstance(called, ast.Attribute) and called.attr in ("get", "setdefault"):
        return _root(called.value)
    return place
