"""Counts the calls that were split, and tells the user of those that cannot be."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from kvstore_hvd.comm.group import Group
from kvstore_hvd.process import log
from kvstore_hvd.split.call import Call
from kvstore_hvd.split.trial import Refusal


class Tally:
    """The messages bypass `logging`, whose files are to be those of one process."""

    def __init__(self) -> None:
        self.split = self.whole = 0
        self.speaks = False  # on the first rank alone
        self.is_inside_refused = False
        self._told: set[str] = set()
        self._unsaid = ""

    @contextlib.contextmanager
    def inside_refused(self) -> Iterator[None]:
        """For the blocks within one that runs whole, of which the user has been told."""
        before, self.is_inside_refused = self.is_inside_refused, True
        try:
            yield
        finally:
            self.is_inside_refused = before

    def refuse(self, call: Call, refusal: Refusal, was_split: bool) -> None:
        self.explain(call.name, _reason(call, refusal), was_split)

    def explain(self, name: str, reason: str, was_split: bool = False) -> None:
        text = f"--split runs {name} whole on every rank, since {reason}."
        if (self.is_inside_refused and not was_split) or text in self._told:
            return
        self._told.add(text)
        self._unsaid = ""
        if was_split:
            self._say(
                f"{text} Its earlier trials did not show that, so the steps since the last one may "
                "differ from one process's. From here on the result is right, and no faster."
            )
        else:
            self._say(f"{text} The result is right, and no faster.")

    def note_reason(self, call: Call, refusal: Refusal) -> None:
        """For the last message, if nothing at all is split and `refuse` has not given it."""
        if not self._told:
            self._unsaid = f" In the last trial of {call.name}, {_reason(call, refusal)}."

    def conclude(self, group: Group) -> None:
        if not self.split:
            self._say(
                f"--split has split nothing, so each of the {group.size} ranks did all the work. "
                "It splits the calls of a Gluon block or a Module, on batches with a sample for "
                f"each rank.{self._unsaid}"
            )

    def _say(self, text: str) -> None:
        if self.speaks:
            log.trace(f"kvstore_hvd: {text}")


def _reason(call: Call, refusal: Refusal) -> str:
    suspects = call.suspects()
    if not suspects or (refusal.is_located and not refusal.reason.startswith("the node")):
        return refusal.reason
    return f"{refusal.reason} (of blocks that are not MXNet's, it holds {', '.join(suspects)})"


tally = Tally()
