"""Connects the compiled BatchNorm (native/batch_norm.cc) to the ranks of a group.

An operator sums a few numbers over the ranks, and waits for that on a thread of MXNet's engine. On
one host it does so by itself, in shared memory. Otherwise it calls back into this module, where
nothing may wait for another operator. That needs the GIL, so a fork first drains the engine
(training/workers.py).
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import traceback

import numpy as np

from kvstore_hvd import job
from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.comm.group import Group
from kvstore_hvd.job import host
from kvstore_hvd.mxcompat.scratch import HostArray
from kvstore_hvd.native import batch_norm
from kvstore_hvd.native.arena import Form
from kvstore_hvd.native.passes import Team, board_row_bytes
from kvstore_hvd.plans.stalls import IN_OPERATOR, Ranks

# Ranks that disagree must still send messages of one length. This has room for 512 channels.
_FIRST_NUMBERS = 1025
_numbers = itertools.count(1)
_made: dict[tuple[CollectiveLog, Ranks], Exchange] = {}  # the compiled code never drops one


def of(group: Group) -> Exchange:
    """The engine runs the operators in one order, so all stores of these ranks share it."""
    key = group.collective_log, group.ranks
    if key not in _made:
        _made[key] = Exchange(group.with_channel(group.channel.family.own))
    return _made[key]


class Exchange:
    """A graph may be given its number before it is connected."""

    def __init__(self, group: Group) -> None:
        self.number = next(_numbers)
        self._group = group
        self._team: Team | None = None
        self._callback = batch_norm.Callback(self._called_back)
        self._buffers: dict[int, HostArray] = {}

    def connect(self) -> None:
        """A collective call, the first time."""
        if self._team is not None:
            return
        self._team = self._find_team()
        batch_norm.add_exchange(self.number, self._team, self._callback)
        if self._team.board is not None:
            begun = functools.partial(batch_norm.exchanges_begun, self.number)
            self._group.collective_log.in_operators[self._group.ranks] = begun

    def _find_team(self) -> Team:
        group = self._group
        if not (group.one_host and all(group.gather_counts(job.current().shares_memory))):
            return Team()
        found = host.connect(group)
        if isinstance(found, str):
            return Team()
        # The passes of a step run beside these operators, so they need a board of their own.
        (board,) = found.joint([Form((group.size, board_row_bytes()), np.dtype("uint8"))])
        return found.team._replace(board=board)

    def _called_back(self, pointer: int, count: int, signature: int) -> int:
        try:
            numbers = np.ctypeslib.as_array((ctypes.c_double * count).from_address(pointer))
            first, rest = numbers[:_FIRST_NUMBERS], numbers[_FIRST_NUMBERS:]
            # Values that have this one's mean, and its mean square, are all equal to it.
            halves = np.array(divmod(signature, 1 << 16), "float64")
            check = np.concatenate([halves, halves**2])
            padding = np.zeros(_FIRST_NUMBERS - first.size)
            sums = self._sum(np.concatenate([first, padding, check]))
            if (sums[_FIRST_NUMBERS:] != check * self._group.size).any():
                return batch_norm.DISAGREED
            first[:] = sums[: first.size]
            if rest.size:
                rest[:] = self._sum(rest)
        except BaseException:  # nothing can be raised through the operator
            traceback.print_exc()
            return batch_norm.FAILED
        return batch_norm.SUMMED

    def _sum(self, numbers: np.ndarray) -> np.ndarray:
        if self._group.messenger_for(numbers.nbytes):
            with np.errstate(all="ignore"):
                return self._group.sum_numbers(numbers, IN_OPERATOR)
        if numbers.size not in self._buffers:
            self._buffers[numbers.size] = HostArray.empty(numbers.shape, "float64")
        array, memory = self._buffers[numbers.size]
        memory[:] = numbers
        self._group.allreduce(array, IN_OPERATOR)
        with self._group.collective_log.waiting(IN_OPERATOR):
            batch_norm.wait_inside_operator(array)
        return memory.copy()
