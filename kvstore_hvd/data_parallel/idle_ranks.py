"""Refuses a step in which a rank without a sample holds a gradient that may or may not count.

A GAN's generator leaves a gradient in the critic, and the critic's own pass overwrites it. A rank
that skips that pass still holds it. A mark of params/short_batches.py makes it give way, but there
is none if the script has cut the batch itself, or has taken it far ahead or in another thread. And
what the script has written there since may be a sum that it keeps by hand, or the old gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

from kvstore_hvd.params import short_batches
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.provenance import Gradient, history
from kvstore_hvd.plans.stalls import Ranks


def count_passes(params: Sequence[Param], ranks: Ranks) -> int:
    """Those since any Trainer's last sum, or 0 if none has written one of these gradients."""
    since = short_batches.last_sum(ranks)
    for param in params:
        for gradient in param.state.gradients:
            if gradient.written_at > since and gradient.awaits_update:
                return max(history.passes_since_sum, 1)
    return 0


def may_refuse(ranks: Ranks, passes: int) -> bool:
    """If so, no sum may start before the header has shown the other ranks' passes."""
    return not passes or ranks in short_batches.idle_without_mark


def check(params: Sequence[Param], ranks: Ranks, summed_at: int) -> None:
    """For a rank that `may_refuse`, and has made fewer backward passes than another. If no pass has
    come since these gradients were `summed_at`, a fresh one is the script's own work."""
    for param in params:
        for gradient in param.state.gradients:
            doubt = gradient.written_at > summed_at and _doubt(gradient, ranks)
            if doubt and _has_values(gradient):
                raise RuntimeError(
                    "This rank has skipped a backward pass, and holds an earlier batch's gradient "
                    f"of '{param.label}'. {doubt} Or leave out batches with fewer samples than "
                    'ranks, as by last_batch="discard".'
                )


def _doubt(gradient: Gradient, ranks: Ranks) -> str | None:
    """Why it is unclear whether it counts, with a remedy."""
    if not (gradient.fresh and gradient.is_unused) or gradient.age:
        return None
    if ranks in short_batches.idle_without_mark:
        return (
            "Another thread takes the batches, so it is unclear whether that counts. Take them in "
            "the main thread."
        )
    if not short_batches.marks_since(ranks, gradient.written_at):
        return (
            "The other ranks have overwritten theirs. Set it to zero before the pass, on all "
            "ranks, or take each batch from a DistributedLoader when it is needed."
        )
    if gradient.is_rewritten:
        return (
            "The script has written to that gradient since, so it is unclear whether that counts. "
            "Change it only under `if len(x):`, or after allreduce_grads()."
        )
    return None


def _has_values(gradient: Gradient) -> bool:
    array = gradient.array
    return bool((array if array.stype == "default" else array.data).asnumpy().any())
