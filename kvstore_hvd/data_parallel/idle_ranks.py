"""Refuses a step in which a rank without a sample holds a gradient that may or may not count.

params/short_batches.py tells which of that rank's gradients one process would have overwritten. It
cannot where another thread has taken the batch, or where the script has written to such a gradient:
that may be a sum which it keeps by hand, or the old gradient, scaled.
"""

from __future__ import annotations

from collections.abc import Sequence

from kvstore_hvd.params import short_batches
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.provenance import Gradient, history
from kvstore_hvd.plans.stalls import Ranks


def check(params: Sequence[Param], ranks: Ranks) -> None:
    """For a rank that has made fewer backward passes than another since the last sum."""
    is_unmarked = ranks in short_batches.idle_without_mark
    if not is_unmarked and (history.passes_since_sum or not short_batches.may_be_in_use(ranks)):
        return
    for param in params:
        for gradient in filter(_is_waiting, param.state.gradients):
            if is_unmarked:
                cause, remedy = "Another thread takes the batches", "Take them in the main thread"
            elif gradient.is_rewritten:
                cause = "The script has written to that gradient since"
                remedy = "Change it only under `if len(x):`, or after allreduce_grads()"
            else:
                continue
            raise RuntimeError(
                "This rank has had no sample of a batch, and holds an earlier batch's gradient of "
                f"'{param.label}'. {cause}, so it is unclear whether that counts. {remedy}. Or "
                'leave out batches with fewer samples than ranks, as by last_batch="discard".'
            )


def _is_waiting(gradient: Gradient) -> bool:
    return gradient.fresh and not (gradient.adds or gradient.pending or gradient.is_applied)
