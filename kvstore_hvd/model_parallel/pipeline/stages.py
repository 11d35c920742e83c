"""Which rank of a pipeline holds which blocks, and the parameters that go with them.

Every rank builds all the blocks, but keeps arrays only for its own. A parameter that blocks of
several ranks use is *tied*: each of them holds a copy, and they sum its gradient after a batch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
from mxnet.context import Context
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import job, messages, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.blocking import reduce_unchecked
from kvstore_hvd.comm.coalesced import broadcast_arrays
from kvstore_hvd.comm.group import Group
from kvstore_hvd.job import pickling
from kvstore_hvd.model_parallel.pipeline.executor import Stage
from kvstore_hvd.model_parallel.pipeline.link import Link, LocalLink
from kvstore_hvd.mxcompat.parameters import Init
from kvstore_hvd.params.placement import place, placement_of
from kvstore_hvd.params.provenance import history
from kvstore_hvd.plans.layout import balance_stages, end_to_end
from kvstore_hvd.plans.schedules import Schedule


class Stages:
    """Divides the blocks into stages, and keeps this rank's (`local`) and their parameters."""

    def __init__(
        self,
        group: Group,
        schedule: Schedule,
        blocks: Sequence[Block],
        balance: Sequence[int] | None,
    ) -> None:
        # This attribute comes first, so that it is unpickled first.
        self._part = pickling.RankGuard(group, "a stage of a Pipeline")
        self.context: Context = mx.current_context()  # for a rank whose stages have no parameters
        self.group, self._schedule, self.blocks = group, schedule, blocks
        self.balance = _checked_balance(blocks, balance, schedule.stages)
        spans = end_to_end(self.balance)
        self.names: dict[str, Parameter] = {}
        self.holders: dict[Parameter, list[int]] = {}  # ranks
        by_stage: list[dict[Parameter, None]] = [{} for _ in spans]
        for stage, span in enumerate(spans):
            for index in range(*span):
                for name, parameter in mxcompat.named_parameters(blocks[index], str(index)).items():
                    self.names[name], by_stage[stage][parameter] = parameter, None
                    holders = {*self.holders.get(parameter, ()), schedule.rank_of(stage)}
                    self.holders[parameter] = sorted(holders)
        handshake.meet(group, "Pipeline()", balance=self.balance, parameters=list(self.names))
        self.own = [p for p, ranks in self.holders.items() if group.rank in ranks]
        self.tied = [p for p in self.own if len(self.holders[p]) > 1]
        for name, parameter in self.names.items():
            if len(self.holders[parameter]) > 1 and not _count(parameter):
                raise ValueError(f"'{name}' is tied across stages, so give its shape (in_units).")
        if group.size > 2:
            subsets = [*map(self._ends, range(schedule.stages - 1)), *self.holders.values()]
            wanted = {tuple(group.ranks[rank] for rank in ranks) for ranks in subsets}
            job.current().groups.add("Pipeline()", sorted(wanted))
        self._local_link = LocalLink()
        self.local = {
            s: Stage(blocks[slice(*spans[s])], list(by_stage[s]), self._link(s - 1), self._link(s))
            for s in schedule.stages_of(group.rank)
        }
        for parameter in self.own:
            copies = self._subgroup(self.holders[parameter]) if parameter in self.tied else None
            placement = placement_of(parameter)
            staged = dataclasses.replace(
                placement, pipeline=group, copies=copies, chunks=len(self.local)
            )
            place(parameter, staged)
        for parameter in self.holders:
            self._distribute(parameter)
        self._made_additive: set[Parameter] = set()
        self._once = messages.Once()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of an array is not tied to its gradient, which would silently stay as it is."""
        vars(self).update(state)
        for parameter in self.own:
            mxcompat.attach_grads(parameter)

    def _ends(self, stage: int) -> list[int]:
        """The ranks that hold this stage and the next."""
        return sorted(map(self._schedule.rank_of, (stage, stage + 1)))

    def _link(self, stage: int) -> Link | None:
        """Between this stage and the next, if both exist."""
        if not 0 <= stage < self._schedule.stages - 1:
            return None
        if self.group.size == 1:
            return self._local_link
        return Link(self._subgroup(self._ends(stage)))

    def _subgroup(self, ranks: Sequence[int]) -> Group:
        if len(ranks) == self.group.size:
            return self.group
        group = job.current().groups.get(tuple(self.group.ranks[rank] for rank in ranks))
        return group.with_traffic(self.group.traffic)

    def initialize(self, init: Init, context: Context | list[Context] | None, again: bool) -> None:
        """Draws the parameters one at a time, in one process's order, and keeps only its own."""
        first = context[0] if isinstance(context, (list, tuple)) else context
        self.context = first or mx.current_context()
        ready = [
            ranks[0] == self.group.rank and bool(mxcompat.data_of(p)) and not again
            for p, ranks in self.holders.items()
        ]
        done = self.group.sum_numbers([*ready, 0], "initialised parameters")
        for parameter in itertools.compress(self.holders, [not count for count in done]):
            parameter.initialize(None, context, init, force_reinit=again)
            self._distribute(parameter)

    @contextlib.contextmanager
    def accumulating(self, keep: bool, steps_may_skip: bool) -> Iterator[None]:
        """Adds up the gradients of the backward passes inside, and of all holders of a tied one.
        They start from zero, unless `keep` or the script's own grad_req="add" says otherwise."""
        for name, parameter in self.names.items():  # of all stages, so that all ranks raise
            if mxcompat.grad_stype_of(parameter) != "default":
                raise TypeError(
                    f"A Pipeline cannot add up the sparse gradient of '{name}'. Use a dense one."
                )
        earlier = {}
        for parameter in self.own:
            if parameter.grad_req == "write":
                self._made_additive.add(parameter)
            restart = not keep and parameter in self._made_additive
            if restart and not steps_may_skip and _has_unused_gradient(parameter):
                self._once.warn(
                    "dropped",
                    "Pipeline.forward_backward() starts from zero, and drops a gradient that no "
                    "step has used. Pass accumulate=True to add to it.",
                )
            if parameter.grad_req == "write":
                mxcompat.make_additive(parameter)
            if mxcompat.grads_of(parameter):
                if parameter in self.tied and not restart:
                    history.localise(history.find([_gradient(parameter)]))
                    earlier[parameter] = _gradient(parameter).copy()
                if parameter in earlier or restart:
                    _gradient(parameter)[:] = 0
        yield
        with mxcompat.untracked():
            for parameter in self.tied:
                copies = placement_of(parameter).copies
                if not copies or not mxcompat.grads_of(parameter):
                    continue
                total = reduce_unchecked(copies, _gradient(parameter), "tied gradient")
                if parameter in earlier:
                    total = total + earlier[parameter]
                total.copyto(_gradient(parameter))

    @mxcompat.untracked()
    def _distribute(self, parameter: Parameter) -> None:
        if data := mxcompat.data_of(parameter):
            broadcast_arrays(self.group, "stage_weights", [mxcompat.legacy(data[0])], [0])
        if self.group.rank not in self.holders[parameter]:
            mxcompat.release(parameter)
            mx.nd.waitall()


def _gradient(parameter: Parameter) -> NDArray:
    return mxcompat.legacy(mxcompat.grads_of(parameter)[0])


def _has_unused_gradient(parameter: Parameter) -> bool:
    fresh = mxcompat.grads_of(parameter) and mxcompat.has_fresh_grad(mxcompat.data_of(parameter)[0])
    return bool(fresh and _gradient(parameter).asnumpy().any())


def _count(parameter: Parameter) -> int:
    """Its number of elements over all slices; 0 while that is unknown."""
    shape = placement_of(parameter).whole_shape
    return 0 if parameter.shape is None else math.prod(max(length, 0) for length in shape)


def _checked_balance(
    blocks: Sequence[Block], balance: Sequence[int] | None, stages: int
) -> list[int]:
    if len(blocks) < stages:
        raise ValueError(f"{len(blocks)} blocks are too few for a pipeline of {stages} stages.")
    if balance is not None:
        if len(balance) != stages or sum(balance) != len(blocks) or min(balance) < 1:
            raise ValueError(
                f"balance must give each of the {stages} stages at least one of the "
                f"{len(blocks)} blocks, and all of them; {list(balance)} does not."
            )
        return [int(count) for count in balance]
    counts = [[_count(p) for p in block.collect_params().values()] for block in blocks]
    known = all(map(all, counts))
    # A block without parameters stays with the one before it: a Trainer needs at least one.
    starts = [index for index, found in enumerate(counts) if found]
    starts = [0, *starts[1:]] if len(starts) >= stages else list(range(len(blocks)))
    runs = list(zip(starts, [*starts[1:], len(blocks)]))
    costs = [sum(map(sum, counts[start:stop])) if known else 1 for start, stop in runs]
    return [runs[b - 1][1] - runs[a][0] for a, b in end_to_end(balance_stages(costs, stages))]
