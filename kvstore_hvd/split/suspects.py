"""Collects the operators that may have mixed the samples in one run of a trial."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.split import graphs
from kvstore_hvd.split.graphs import PICKING, Graph, Suspect

_PLUMBING = "kvstore_hvd.", "mxnet.ndarray", "mxnet.numpy", "mxnet.util", "mxnet._"


def place_in_code() -> Hashable:
    """The instruction that has called the running operator."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti


class Suspects:
    """They are kept by their places in the code, since a loop may be shorter in another run."""

    def __init__(self) -> None:
        self._found: dict[Hashable, list[Suspect]] = {}
        # A block may pick a sample only to learn its shape.
        self._unread: dict[Hashable, dict[int, tuple[Hashable, Suspect]]] = {}
        self._picked: dict[int, NDArray] = {}  # so that no other array gets its id or storage

    def note(
        self,
        operator: str,
        block: str,
        inputs: Sequence[NDArray],
        settings: Mapping[str, Any],
        result: Any,
    ) -> None:
        self._note_reads(graphs.read_by(operator, inputs))
        if not graphs.is_suspect(operator, settings):
            return
        output = result if isinstance(result, NDArray) else result[0]
        shapes, axes = tuple(one.shape for one in inputs), graphs.moving_axes(operator, settings)
        place, suspect = place_in_code(), Suspect(operator, block, shapes, output.shape, axes)
        if PICKING.search(operator) and axes == []:
            self._unread.setdefault(_memory_of(output), {})[id(output)] = place, suspect
            self._picked[id(output)] = output
        else:
            self._add(place, suspect)

    def note_graph(self, graph: Graph, inputs: Sequence[NDArray]) -> None:
        self._note_reads(inputs)
        for found in graph.suspects([array.shape for array in inputs]):
            self._add(found.place, found._replace(place=f"the node {found.place}"))

    def find_mixing(self, in_part: Suspects, samples: int) -> Suspect | None:
        """For those of the whole batch's run."""
        for key, wholes in self._found.items():
            parts = in_part._found.get(key, [])
            if len(parts) != len(wholes) and PICKING.search(wholes[0].operator):
                continue  # A loop picks each sample in turn.
            for whole, part in zip(wholes, parts):
                if whole.mixes(part, samples):
                    return whole
        return None

    def _add(self, place: Hashable, suspect: Suspect) -> None:
        self._found.setdefault((place, suspect.operator), []).append(suspect)

    def _note_reads(self, arrays: Sequence[NDArray]) -> None:
        for array in arrays if self._unread else ():
            picks = self._unread.get(_memory_of(array), {})
            # A reshaped view may be of any of the rows that were picked from one array.
            for key in [id(array)] if id(array) in self._picked else list(picks):
                if pick := picks.pop(key, None):
                    self._add(*pick)


def _memory_of(array: NDArray) -> Hashable:
    """The same for a reshaped view, and not for the array from which a view was picked."""
    return mxcompat.storage_id(array.handle), array.size
