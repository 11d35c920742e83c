"""Gives every rank the same weights before a gradient is taken at them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.coalesced import broadcast_arrays
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import drift
from kvstore_hvd.native.packing import checksum_of
from kvstore_hvd.params.param import Param, ParamState, Sync
from kvstore_hvd.params.provenance import history

_all: weakref.WeakSet[WeightSync] = weakref.WeakSet()
_outdated: weakref.WeakSet[ParamState] = weakref.WeakSet()


class WeightSync:
    """Keeps the copies of some parameters equal on the ranks of a group.

    Edits are only noted when they are made, and sent before the next training pass: a rank may
    load other weights to evaluate them alone, and must not wait for the rest then.
    """

    passes_on = False

    def __init__(self, group: Group, name: str, params: Sequence[Param]) -> None:
        self.group, self.params, self._name = group, params, name
        self.edits: set[int] = set()  # places in `params`
        # Even with no edit of its own, a rank looks once for another's: rank 0 may have resumed.
        self.unchecked = True
        self.alert()
        for place, param in enumerate(params):
            for earlier, number in list(param.state.syncs.items()):
                if number in earlier.edits and earlier.group.ranks == group.ranks:
                    self.edits.add(place)
            param.state.syncs[self] = place
        handshake.offer(group, f"{name}.weights", self._serve)
        _all.add(self)

    def alert(self) -> None:
        for param in self.params:
            param.state.has_news = True

    def edited(self, place: int) -> None:
        if not self.edits:
            self.alert()
        self.edits.add(place)

    def take_first_ranks(self) -> None:
        ready = [place for place, param in enumerate(self.params) if param.ready]
        self._request("the initial broadcast", ready)

    def initialized(self, place: int) -> None:
        """A deferred shape has become known, in the middle of a forward pass."""
        self._request(f"the first use of '{self.params[place].label}'", [place])

    def before_forward(self) -> None:
        if self.edits or self.unchecked:
            self.unchecked = False
            self.send_edits()

    def send_edits(self) -> None:
        self._request("the broadcast of loaded weights", [])

    def copy_from(self, params: Sequence[Param], roots: Sequence[int]) -> None:
        values = [param.dense_weight() for param in params]
        broadcast_arrays(self.group, f"{self._name}.weights", values, roots)
        for param, value in zip(params, values):
            if param.sparse_weight:
                param.assign(value)
            param.spread()

    def _request(self, what: str, places: Iterable[int]) -> None:
        places = sorted({*places, *(n for n in self.edits if self.params[n].ready)})
        content = {}
        for place in places:
            param, is_edit = self.params[place], place in self.edits
            is_late = is_edit and param.state.edited_after_pass
            content[str(place)] = param.arrays()[0].shape, is_edit, is_late
        self.edits.clear()
        handshake.request(self.group, f"{what} in {self._name}", f"{self._name}.weights", content)

    @mxcompat.untracked()
    def _serve(self, requests: dict[int, handshake.Facts]) -> None:
        roots: dict[int, int] = {}
        shapes: dict[int, tuple[int, ...]] = {}
        edited, late = set(), set()
        for rank in sorted(requests, reverse=True):
            for text, (shape, is_edit, is_late) in requests[rank].items():
                place = int(text)
                if shapes.setdefault(place, shape) != shape:
                    raise ValueError(
                        f"The ranks disagree on the shape of '{self.params[place].label}': {shape} "
                        f"and {shapes[place]}. Their inputs must have the same number of features."
                    )
                roots[place] = rank if is_edit else roots.get(place, 0)
                if is_edit:
                    edited.add(place)
                if is_late:
                    late.add(place)
        places = sorted(roots)
        params = [self.params[place] for place in places]
        # An edit between the backward pass and the step leaves the gradient right.
        used = [p for place, p in zip(places, params) if place not in late and _has_been_used(p)]
        before = {param: checksum_of(param.weight()) for param in used}
        for place, param in zip(places, params):
            if not param.ready:
                param.initialize(shapes[place])
            drift.forget_edit(param.state.identity)
            param.state.edited_after_pass = False
            for sync, number in list(param.state.syncs.items()):
                if sync.group.ranks == self.group.ranks:
                    sync.edits.discard(number)
                elif place in edited and roots[place] != self.group.rank and self.passes_on:
                    sync.edited(number)
        self.copy_from(params, [roots[place] for place in places])
        for param, old in before.items():
            if checksum_of(param.weight()).asscalar() != old.asscalar():
                param.state.outdated, param.state.has_news = param.label, True
                _outdated.add(param.state)


class CopySync(WeightSync):
    """For ranks that hold the same weights but do not sum their gradients: those that share
    sliced layers, and stages with a tied weight. What it spreads goes on to the other replicas."""

    passes_on = True

    def before_step(self, facts: handshake.Facts) -> None:
        if self.edits:
            self.send_edits()
        handshake.meet(
            self.group, "a step of weights that several parts of the model hold", **facts
        )
        self.unchecked = True  # no step header would tell this rank of another's edit in time
        self.alert()


def latest(state: ParamState) -> list[tuple[Sync, int]]:
    """For each group that holds the parameter, its newest WeightSync; the replicas' comes last."""
    newest = {sync.group.ranks: (sync, place) for sync, place in list(state.syncs.items())}
    return sorted(newest.values(), key=lambda pair: not pair[0].passes_on)


def expect_edits(group: Group) -> None:
    """The ranks have met in a call that often follows a load on one of them. They ask each other
    for edits before the next training pass, which then has the right weights."""
    for sync in list(_all):
        if sync.group.ranks == group.ranks:
            sync.unchecked = True
            sync.alert()


def note_edit(state: ParamState) -> None:
    state.table = None
    state.edited_after_pass = any(gradient.awaits_update for gradient in state.gradients)
    for sync, place in list(state.syncs.items()):
        sync.edited(place)


def before_forward(state: ParamState) -> None:
    for sync, _ in latest(state):
        sync.before_forward()
    state.has_news = False
    # This pass replaces the outdated gradient, unless it adds to it.
    if state.outdated and not any(g.adds and g.array.asnumpy().any() for g in state.gradients):
        state.outdated = None
        _outdated.discard(state)


def outdated_gradients(params: Sequence[Param]) -> list[str]:
    """The parameters whose gradient this rank has taken at another value than they have now."""
    if not _outdated:
        return []
    return [p.label for p in params if p.state.outdated and any(g.fresh for g in p.state.gradients)]


def refuse_outdated_gradients(group: Group, params: Sequence[Param]) -> None:
    """A collective call, for when some rank has one."""
    found = group.gather_objects(outdated_gradients(params))
    rank, labels = next((rank, labels) for rank, labels in zip(group.ranks, found) if labels)
    raise RuntimeError(
        f"Rank {rank} took this step's gradient before it had the other ranks' value of "
        f"'{labels[0]}', so the step would differ from one process's. Make the Trainer before the "
        "first training pass. Load or set weights on all ranks, or call kv.barrier() after it."
    )


def _has_been_used(param: Param) -> bool:
    gradients = param.state.gradients
    return any(history.has_open_pass or gradient.awaits_update for gradient in gradients)
