"""Ends a job whose replicas have come apart where no hook sees it, such as by a write in place.

Replicas that get the same updates keep any difference that they once have. So it is enough to
compare them now and then, to fail early, and once more as the last step left them, to be sure. By
the end of the job that model may be gone, or hold other weights. So each weight adds its checksum
to a ledger when it is dropped, and the ranks compare their ledgers at the end.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Callable

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import job, messages, mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.native.packing import add_checksum, checksum_of
from kvstore_hvd.params.param import Param
from kvstore_hvd.plans.stalls import Ranks, name_ranks

_LONGEST_GAP = 1024
_ADVICE = (
    "Look for code that writes to it in place on some ranks only, or that draws random numbers. "
    "To give one rank other weights after training, use set_data or load_parameters."
)


class _Entry:
    """A line of the ledger. Weights of several models may share one, which keeps it short."""

    def __init__(self) -> None:
        self.label = ""
        self.trained, self.final = (mx.nd.zeros(1, mx.cpu(), "int64") for _ in range(2))


class _Watched:
    """An array that must be the same on some ranks."""

    def __init__(self, ranks: Ranks, place: Hashable, label: str, array: NDArray) -> None:
        self.ranks, self.place, self.label, self.array = ranks, place, label, array
        self.before_edits: NDArray | None = None  # the checksum, once the script has replaced it
        self.settle: Callable[[], None] | None = None

    @mxcompat.untracked()
    def enter_in_ledger(self) -> None:
        if job.running:
            if self.settle:
                self.settle()
            entry = _ledger.setdefault((self.ranks, self.place), _Entry())
            entry.label, final = self.label, checksum_of(self.array)
            add_checksum(final, entry.final)
            add_checksum(final if self.before_edits is None else self.before_edits, entry.trained)


_ledger: dict[tuple[Ranks, Hashable], _Entry] = {}
_watched: weakref.WeakKeyDictionary[object, tuple[_Watched, weakref.ref[object]]]
_watched = weakref.WeakKeyDictionary()
# The garbage collector may run between a call of MXNet's and the reading of its result, such as a
# shape, which a second call would overwrite. So its callbacks only add to this list.
_dropped: list[_Watched] = []


def enter_dropped() -> None:
    """Puts the arrays of owners that are gone in the ledger, which frees them."""
    while _dropped:
        _dropped.pop().enter_in_ledger()


def watch(
    owner: object,
    ranks: Ranks,
    key: int,
    label: str,
    array: NDArray,
    settle: Callable[[], None] | None = None,
) -> None:
    """All of `ranks` must call it for their `owner`s, with the same key. Each rank drops its owner
    at a moment of its own, so an array that lags behind the script needs a way to `settle` it."""
    enter_dropped()
    array = array.detach()  # or it would keep its gradient alive
    if owner in _watched and (watched := _watched[owner][0]).ranks == ranks:
        watched.array, watched.settle = array, settle
        return
    release(owner)
    if len(ranks) > 1:
        watched = _Watched(ranks, (key, array.shape), label, array)
        watched.settle = settle
        # weakref.finalize does nothing once its own exit handler has run, which may be before ours.
        _watched[owner] = watched, weakref.ref(owner, lambda _: _dropped.append(watched))


def release(owner: object) -> None:
    """From here on the ranks may differ, as when each goes on training by itself."""
    if owner in _watched:
        _watched.pop(owner)[0].enter_in_ledger()


@mxcompat.untracked()
def before_edit(owner: object) -> None:
    """The script is about to replace the values, perhaps on this rank alone."""
    if owner in _watched and (watched := _watched[owner][0]).before_edits is None:
        watched.before_edits = checksum_of(watched.array)


def forget_edit(owner: object) -> None:
    if owner in _watched:
        _watched[owner][0].before_edits = None


@mxcompat.untracked()
def fingerprint(array: NDArray) -> int:
    """A checksum that is small enough to travel as a float. It waits for the array."""
    return int(checksum_of(array).asscalar()) % 2**48


def compare_at_exit(world: Group) -> None:
    for owner in list(_watched):
        release(owner)
    enter_dropped()
    own = {
        line: (entry.label, entry.trained.asscalar(), entry.final.asscalar())
        for line, entry in list(_ledger.items())
    }
    _ledger.clear()
    ledgers, edited = world.gather_objects(own), None
    for line in {line: None for ledger in ledgers for line in ledger}:
        found = {rank: ledgers[rank][line] for rank in line[0] if line in ledgers[rank]}
        label = next(iter(found.values()))[0]
        if text := _difference(label, {rank: one[1] for rank, one in found.items()}):
            raise RuntimeError(f"The replicas have drifted apart: {text}. {_ADVICE}")
        edited = edited or _difference(label, {rank: one[2] for rank, one in found.items()})
    if edited and world.rank == 0:
        messages.warn(
            f"The job ends with replicas that differ: {edited}. It was loaded or set after the "
            "last step. If every rank is to hold one model, load the same weights on all, or call "
            "kvstore_hvd.broadcast_parameters."
        )


class DriftCheck:
    """Compares one Trainer's weights between the ranks: now and then, and sooner after the script
    has had them in hand. The gaps grow, so that a script that does so in every step pays little."""

    reads = 0  # of any trained weight, outside a recorded pass

    def __init__(self, group: Group, params: Sequence[Param]) -> None:
        self._params, self._group = params, group
        self._reads, self._steps, self._last = DriftCheck.reads, 0, 0
        self.is_doubted = False  # the ranks' optimizers differ in something that may matter

    @property
    def suspects(self) -> bool:
        return self.is_doubted or self._reads != DriftCheck.reads

    def watch_arrays(self) -> None:
        """For a step in which the parameters have new arrays."""
        for param in self._params:
            if param.trainable and not param.sums_itself:
                owner = param.state.identity
                watch(owner, self._group.ranks, param.key, param.label, param.weight())

    def before_update(self, suspected: bool) -> None:
        enter_dropped()
        self._steps += 1
        gap = 1 + min(self._last // 4, _LONGEST_GAP) if suspected else _LONGEST_GAP
        if self._steps >= max(self._last + gap, 2):
            self._reads, self._last = DriftCheck.reads, self._steps
            self.require_identical("The replicas have drifted apart:")

    def require_identical(self, when: str) -> None:
        if self._group.size == 1:
            return
        arrays = {p: p.weight() for p in self._params if p.trainable and not p.sums_itself}
        checksums = list(map(checksum_of, arrays.values()))
        everyones = self._group.gather_objects([one.asscalar() for one in checksums])
        for param, found in zip(arrays, zip(*everyones)):
            if text := _difference(param.label, dict(zip(self._group.ranks, found))):
                for told in arrays:
                    _watched.pop(told.state.identity, None)  # so that it is said only once
                raise RuntimeError(f"{when} {text}. {_ADVICE}")


def _difference(label: str, found: dict[int, int]) -> str | None:
    first = next(iter(found))
    odd = [rank for rank, value in found.items() if value != found[first]]
    return f"'{label}' on {name_ranks(odd)} differs from rank {first}'s" if odd else None
