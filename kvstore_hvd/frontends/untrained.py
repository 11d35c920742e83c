"""Refuses parameters that no Trainer holds, such as a frozen body, if they differ between ranks.

Initializers draw alike, so that takes seeds, files or values that the script has made different.
"""

from __future__ import annotations

import gc
import itertools
import re
import weakref

from mxnet.gluon import Parameter

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.drift import fingerprint
from kvstore_hvd.frontends.initializers import share_early_draws
from kvstore_hvd.mxcompat.parameters import STATISTICS
from kvstore_hvd.params.placement import placement_of

seen: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()
_unchecked: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()


def note_use(parameter: Parameter) -> None:
    seen[id(parameter)] = parameter
    if placement_of(parameter).sharded_over:  # each rank has another part
        return
    # BatchNorm's running statistics are each rank's own.
    if not parameter.name.endswith(STATISTICS):
        _unchecked[id(parameter)] = parameter


def note_new_value(parameter: Parameter) -> None:
    """It will be compared again after its next use."""
    seen.pop(id(parameter), None)


class UntrainedCheck:
    """Compares such parameters in the first step after their use, and again after a new value."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._service = group, f"{name}.untrained"
        self._checking = weakref.WeakSet[Parameter]()
        handshake.offer(group, self._service, self._serve)
        share_early_draws(group)

    def before_step(self) -> None:
        if not _unchecked or self._group.size == 1:
            return
        self._checking.update(p for p in _unchecked.values() if not mxcompat.has_trainer(p))
        _unchecked.clear()
        try:
            if found := self._fingerprints():
                what = "the check of untrained weights"
                handshake.request(self._group, what, self._service, found)
        finally:
            self._checking.clear()

    def _fingerprints(self) -> handshake.Facts:
        found: dict[str, dict[int, str]] = {}
        for parameter in filter(mxcompat.data_of, self._checking):
            # Automatic prefixes may differ between the ranks.
            kind = f"{re.sub('[0-9]+', '', parameter.name)} {parameter.shape}"
            value = mxcompat.legacy(mxcompat.data_of(parameter)[0])
            found.setdefault(kind, {})[fingerprint(value)] = parameter.name
        return found

    def _serve(self, requests: dict[int, handshake.Facts]) -> None:
        if not self._difference(requests):
            return
        gc.collect()  # a model that the script has dropped does no harm
        everyones = self._group.gather_objects(self._fingerprints())
        if difference := self._difference({rank: everyones[rank] for rank in requests}):
            raise ValueError(
                f"{difference}, so they would train different models. Call "
                "kvstore_hvd.broadcast_parameters(net, kv) after initialising or loading it. "
                "If each rank is meant to have its own, give it to a Trainer with kvstore=None."
            )

    def _difference(self, fingerprints: dict[int, handshake.Facts]) -> str | None:
        (first_rank, first), *others = fingerprints.items()
        for (rank, found), (kind, ours) in itertools.product(others, first.items()):
            # One rank may have a model more, as for validation.
            theirs = found.get(kind) or ours
            odd = ours.keys() - theirs.keys()
            if odd and theirs.keys() - ours.keys():
                return (
                    f"No Trainer holds the parameter '{ours[odd.pop()]}', and it differs between "
                    f"ranks {self._group.ranks[first_rank]} and {self._group.ranks[rank]}"
                )
        return None
