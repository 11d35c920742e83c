"""Decides which ranks' gradients belong to a Module's update.

A Module has no flag for a stale gradient: its update applies whatever the arrays hold. That is the
latest backward pass in one process. So a rank whose last pass is older than another's adds nothing.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from kvstore_hvd.comm.group import Group
from kvstore_hvd.native.packing import checksum_of
from kvstore_hvd.params import short_batches
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.provenance import Gradient
from kvstore_hvd.plans.stalls import Ranks


class LastPass(enum.IntEnum):
    """How old a rank's is. The ranks' sum reaches a value only if one has that, or a newer one."""

    APPLIED = 0
    BEFORE_MARK = 1  # of short_batches.py
    CURRENT = 1 << 20


def last_pass(gradients: Sequence[Gradient], ranks: Ranks) -> LastPass:
    times = [gradient.written_at for gradient in gradients if not gradient.is_applied]
    if gradients and not times:
        return LastPass.APPLIED
    is_older = short_batches.marks_since(ranks, max(times, default=0))
    return LastPass.BEFORE_MARK if gradients and is_older else LastPass.CURRENT


def withdraw_if_older(params: Sequence[Param], own: LastPass, total: float) -> None:
    """`total` is the sum of all ranks' LastPass."""
    if any(own < newer <= total for newer in LastPass):
        for param in params:
            for gradient in param.state.gradients:
                gradient.fresh &= not gradient.is_applied and gradient.is_rewritten


def look_for_writes(group: Group, params: Sequence[Param], have_all_data: bool) -> None:
    """A collective call, for an update that no backward pass has preceded on any rank. Where a sum
    now differs between the ranks, the script has written each rank's own gradient over it."""
    firsts = [param.state.gradients[0] for param in params]
    checksums = [checksum_of(one.array) if one.pending else None for one in firsts]
    own = [None if checksum is None else checksum.asscalar() for checksum in checksums]
    for param, found in zip(params, zip(*group.gather_objects(own))):
        is_written = len(set(found)) > 1
        if not have_all_data and (is_written or None in found):
            raise RuntimeError(
                f"No backward pass has written the gradient of '{param.label}' since the last "
                "update, and some rank has had no data, so it is unclear whose gradients count. "
                "Use this Module's own backward, or give every rank a part of each batch."
            )
        if is_written:
            for gradient in param.state.gradients:
                gradient.summed_over, gradient.pending = None, False
