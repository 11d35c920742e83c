"""Reads and rewrites a symbol's graph, which MXNet gives as JSON."""

from __future__ import annotations

import functools
import json
import re
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kvstore_hvd.split import internals
from kvstore_hvd.split.layout import Shape

Node = dict[str, Any]

# The operators that can add up an axis. Others may match too, which does no harm.
REDUCING = re.compile(r"sum|mean|max|min|prod|norm$|moments|std|var|dot|gemm|matmul|average")
# Those that move or combine values along an axis and may keep the shape, with that axis's default.
_ALONG = {
    **dict.fromkeys(("flip", "reverse", "roll", "cumsum"), None),
    **dict.fromkeys(("take", "shuffle", "gather_nd", "advanced_indexing", "SequenceReverse"), 0),
    **dict.fromkeys(("sort", "argsort", "softmin", "softmax", "log_softmax"), -1),
    **dict.fromkeys(("masked_softmax", "masked_log_softmax"), -1),
}
_JOINING = re.compile("[Cc]oncat(enate)?$")
# Those that can pick some of the samples, and leave out the others.
PICKING = re.compile(r"(slice(_axis|_like)?|take|pick|topk|gather_nd|indexing|[Ll]ast)$")
_SHAPING = re.compile(r"((zeros|ones|full|arange|normal|uniform)_like|(shape|size)_array)$")
BATCH_NORM = re.compile("BatchNorm|batch_norm")
_DROPOUT = "Dropout", "RNN"
DRAW = re.compile(r"(?:_(?:random|npi)_)?(normal|uniform)(?:_like|_n)?")
# A trial holds each draw at one value. If the block makes a mask of that, some values give only
# zeros, which hide all before them. So it is tried at each of these quantiles.
QUANTILES = 0.6, 0.001, 0.999
_TINY = 1e-30  # MXNet refuses a scale of zero


class Suspect(NamedTuple):
    """An operator that may have mixed the samples."""

    operator: str
    place: str  # the name of its node or of its block
    inputs: tuple[Shape, ...]
    output: Shape
    axes: Sequence[int] | None  # along which it has moved values. None stands for all.

    def mixes(self, in_part: Suspect, samples: int) -> bool:
        """By its shapes in the runs of the whole batch and of a part. Unlike the call's outputs,
        these also show mixing that a factor of zero hides for now."""
        if self[:2] != in_part[:2] or self.inputs == in_part.inputs:
            return False
        if self.output == in_part.output:
            picks = PICKING.search(self.operator) and self.inputs[0] != in_part.inputs[0]
            return bool(REDUCING.search(self.operator) or (picks and all(self.inputs)))
        of_samples = [
            [length == samples != other for length, other in zip(*shapes)]
            for shapes in zip(self.inputs, in_part.inputs)
        ]
        if _JOINING.search(self.operator):  # of pieces of the batch, in any order
            lengths = zip(self.output, in_part.output, self.inputs[0])
            return any(whole == samples not in (part, piece) for whole, part, piece in lengths)
        if any(sum(flags) > 1 for flags in of_samples):  # a value for each pair of samples
            return True
        if self.operator.endswith("gather_nd") and self.inputs[1][0] > 1:  # It picks within each.
            return False
        first = of_samples[0]
        axes = range(len(first)) if self.axes is None else self.axes
        return self.output == self.inputs[0] and any(first[axis] for axis in axes)


def moving_axes(operator: str, settings: Mapping[str, Any]) -> Sequence[int] | None:
    """The axes along which an operator moves values, or None for all."""
    name = re.sub("^_(np[ix]?_)?", "", operator)
    if name == "slice":
        steps = str(settings.get("step")).split(",")
        return [axis for axis, step in enumerate(steps) if "-" in step]
    if name not in _ALONG:
        return []
    return list(map(int, re.findall(r"-?\b\d+", str(settings.get("axis", _ALONG[name]))))) or None


def is_suspect(operator: str, settings: Mapping[str, Any]) -> bool:
    is_named = any(names.search(operator) for names in (REDUCING, _JOINING, PICKING))
    return is_named or moving_axes(operator, settings) != []


def read_by(operator: str, inputs: Sequence[Any]) -> Sequence[Any]:
    """Those of an operator's inputs of which it uses the values, and not only the shape."""
    if _SHAPING.search(operator):
        return []
    return inputs[:1] if operator.endswith("_like") else inputs


def held_at(kind: str, first: Any, second: Any, quantile: float) -> tuple[Any, Any]:
    """The parameters of a normal or uniform draw that gives only this quantile."""
    if kind == "normal":
        return first + second * statistics.NormalDist().inv_cdf(quantile), _TINY
    value = first + (second - first) * quantile
    return value, value


def without_noise(operator: str, settings: dict[str, Any], quantile: float) -> dict[str, Any]:
    """The settings to change for a random operator to give the same for any sample."""
    if operator in _DROPOUT:
        is_on = float(settings.get("p", 0.5 if operator == "Dropout" else 0))
        return {"p": "0"} if is_on else {}
    if draw := DRAW.fullmatch(operator):
        names = ("loc", "scale") if draw[1] == "normal" else ("low", "high")
        first, second = (str(settings.get(name, default)) for default, name in enumerate(names))
        if "None" in (first, second):  # An array stands for it, and only a number can be changed.
            return {"scale": str(_TINY)} if draw[1] == "normal" and second != "None" else {}
        return dict(zip(names, map(str, held_at(draw[1], float(first), float(second), quantile))))
    if operator == "LeakyReLU" and settings.get("act_type") == "rrelu":
        return {"act_type": "leaky"}
    return {}


class Graph:
    """A symbol, and what a trial needs of it."""

    def __init__(self, symbol: Any) -> None:
        self.symbol = symbol

    @functools.cached_property
    def _json(self) -> dict[str, Any]:
        return json.loads(self.symbol.tojson())

    def quiet_symbol(self, quantile: float) -> Any:
        """The same graph with no noise, which is `symbol` itself if that has none."""
        nodes = _all_nodes(self._json)
        if not any(without_noise(node["op"], node.get("attrs", {}), quantile) for node in nodes):
            return self.symbol
        graph = json.loads(self.symbol.tojson())
        for node in _all_nodes(graph):
            if changes := without_noise(node["op"], node.get("attrs", {}), quantile):
                node.setdefault("attrs", {}).update(changes)
        return internals.symbol_from(graph, type(self.symbol))

    @functools.cached_property
    def operators(self) -> set[str]:
        return {node["op"] for node in _all_nodes(self._json)}

    @functools.cached_property
    def _read(self) -> set[int]:
        """The nodes whose values can reach an output."""
        found = {entry[0] for entry in self._json["heads"]}
        for number, node in reversed(list(enumerate(self._json["nodes"]))):
            if number in found:
                found.update(entry[0] for entry in read_by(node["op"], node["inputs"]))
        return found

    def suspects(self, shapes: Sequence[Shape]) -> list[Suspect]:
        """For inputs of these shapes."""
        nodes = {
            n: node
            for n, node in enumerate(self._json["nodes"])
            if n in self._read and is_suspect(node["op"], node.get("attrs", {}))
        }
        if not nodes:
            return []
        entries = [entry for n, node in nodes.items() for entry in ([n, 0, 0], *node["inputs"])]
        watched = internals.symbol_from({**self._json, "heads": entries + self._json["heads"]})
        given = dict(zip(self.symbol.list_inputs(), shapes))
        found = iter(watched.infer_shape_partial(**given)[1])
        suspects = []
        for node in nodes.values():
            output, *inputs = (next(found) for _ in range(1 + len(node["inputs"])))
            axes = moving_axes(node["op"], node.get("attrs", {}))
            suspects.append(Suspect(node["op"], node["name"], tuple(inputs), output, axes))
        return suspects

    def cut(self, data: Collection[str]) -> tuple[Any, Any, list[str]] | None:
        """Parts the graph behind the last use of a weight, where the loss begins. Returns the body,
        the tail, and the names under which the tail takes the body's outputs. None if no weight
        meets any of the inputs that `data` names."""
        nodes, body = self._json["nodes"], self._body(data)
        names: dict[tuple[int, int], str] = {}

        def redirected(entry: list[int]) -> list[int]:
            if entry[0] not in body:
                return entry
            key = entry[0], entry[1]
            names.setdefault(key, f"split_output{len(names)}")
            return [len(nodes) + list(names).index(key), 0, 0]

        tail_nodes = [
            node if n in body else {**node, "inputs": list(map(redirected, node["inputs"]))}
            for n, node in enumerate(nodes)
        ]
        heads = list(map(redirected, self._json["heads"]))
        if not names:
            return None
        tail_nodes += [{"op": "null", "name": name, "inputs": []} for name in names.values()]
        for number, head in enumerate(heads):  # MXNet puts no bare input on the tape as an output
            if head[0] >= len(nodes):
                heads[number] = [len(tail_nodes), 0, 0]
                tail_nodes.append({"op": "_copy", "name": f"split_copy{number}", "inputs": [head]})
        parts = {"heads": [[*key, 0] for key in names]}, {"nodes": tail_nodes, "heads": heads}
        first, second = (
            internals.symbol_from({**self._json, **p}, type(self.symbol)) for p in parts
        )
        return first, second, list(names.values())

    def _body(self, data: Collection[str]) -> set[int]:
        """The operators in which a weight meets the data, and those on the data's way there."""
        nodes = self._json["nodes"]
        of_data: set[int] = set()
        of_weights: set[int] = set()  # and of no data
        body = set()
        for number, node in enumerate(nodes):
            sources = {entry[0] for entry in node["inputs"]}
            if node["op"] == "null":
                (of_data if node["name"] in data else of_weights).add(number)
            elif sources & of_data:
                of_data.add(number)
                weights = [nodes[source] for source in sources & of_weights]
                # A sum with something that was computed from weights is a penalty on them.
                is_sum = re.search("add|plus", node["op"], re.IGNORECASE)
                if any(weight["op"] == "null" or not is_sum for weight in weights):
                    body.add(number)
            elif sources & of_weights:
                of_weights.add(number)
        for number in reversed(range(len(nodes))):
            if number in body:
                sources = {entry[0] for entry in nodes[number]["inputs"]} & of_data
                body.update(source for source in sources if nodes[source]["op"] != "null")
        return body


def _all_nodes(graph: dict[str, Any]) -> Iterator[Node]:
    for node in graph["nodes"]:
        yield node
        for subgraph in node.get("subgraphs", ()):
            yield from _all_nodes(subgraph)
