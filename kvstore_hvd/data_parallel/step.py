"""One training step, from top to bottom. Start reading at `run`.

MXNet is lazy: when a script calls `step`, its backward pass has only been queued. So a step
queues too, and waits for nothing but one small message, the header, which needs no gradient and
travels while the backward pass still runs. After the header all ranks know the same things, so
they queue the same sums and the same update.

A script may also ask for the sums alone, as for clipping, and update later. And inside `join` a
rank without data goes through the others' phases. The other public functions here serve those.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from mxnet.ndarray import NDArray

from kvstore_hvd import job, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.data_parallel import balancer, facts, idle_ranks, join, module_passes, weights
from kvstore_hvd.data_parallel.gradients import GradientState
from kvstore_hvd.data_parallel.replica import Replica
from kvstore_hvd.native import clock
from kvstore_hvd.optim import optimizers
from kvstore_hvd.options import is_naive_engine
from kvstore_hvd.params import short_batches
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.provenance import history
from kvstore_hvd.reduce.rollback import Rollback


class Goal(enum.Enum):
    """What the gradients are summed for."""

    OUR_UPDATE = enum.auto()  # it follows at once, so nothing can look at the sums before it
    SCRIPTS_UPDATE = enum.auto()  # a subclass's code follows, and may look at anything
    SUM_ONLY = enum.auto()  # as in allreduce_grads


class Header(NamedTuple):
    """The numbers that the ranks add up. The sum of a flag counts the ranks that have set it."""

    batch_size: float
    all_new: float  # all of the rank's gradients await their sum
    all_summed: float
    last_pass: float  # a LastPass
    passes: float  # backward, as idle_ranks.py counts them
    suspects_drift: float
    needs_plan: float  # it has new arrays, or its script has looked at the optimizer's states
    reads_gradients: float
    has_outdated_gradients: float


class Order(NamedTuple):
    """What a rank that has run out of data needs, to take part in another's step."""

    replica: str
    goal: Goal
    settings: dict[str, Any]


@mxcompat.untracked()
def run(replica: Replica, batch_size: float, ignore_stale: bool) -> None:
    """The update divides the sum of the gradients by the mean of the ranks' `batch_size`."""
    step = _Step(replica, Goal.OUR_UPDATE)
    state = step.find_state()
    header = step.agree(state, batch_size)
    step.sum(header)
    _update(replica, ignore_stale)


@mxcompat.untracked()
def sum_gradients(replica: Replica, batch_size: float | None = None) -> None:
    """Leaves the whole sums in the gradients. With a `batch_size`, the script's update is next."""
    step = _Step(replica, Goal.SUM_ONLY if batch_size is None else Goal.SCRIPTS_UPDATE)
    step.sum(step.agree(step.find_state(), batch_size or 0))


@mxcompat.untracked()
def update(replica: Replica, ignore_stale: bool) -> None:
    """The last phase. It also comes alone, after `follow` or a `sum_gradients` for an update."""
    _update(replica, ignore_stale)


def _update(replica: Replica, ignore_stale: bool) -> None:
    replica.count_step()
    span, replica.span = replica.span, None
    overflowed = replica.overflow_test()
    if overflowed and overflowed():
        return
    gradients = replica.gradients
    params = gradients.use_up(ignore_stale)
    with contextlib.ExitStack() as stack:
        for pager in gradients.pagers:
            stack.enter_context(pager.changing())
        summed_on_the_way = replica.update.plan(params)
        last_stage = gradients.dense.hand_over(summed_on_the_way)
        replica.update.apply(params, last_stage)
    gradients.dense.finish()  # a rank's other devices can get the sum only now
    if span:
        span.end(params[0].arrays()[0] if params else None)
    _keep_copies_equal(replica, params)


@mxcompat.untracked()
def follow(replica: Replica, outcome: handshake.Outcome) -> bool:
    """Takes part in a sum for which this rank has no data. Returns whether an update is next."""
    step = _Step(replica, outcome.note.order.goal, following=True)
    join.take_order(replica, outcome)
    join.check_facts(replica, outcome, step.note().facts)
    replica.gradients.begin_step()
    step.sum(step.accept(outcome))
    return step.updates


def sum_before_step(arrays: Sequence[NDArray]) -> None:
    """For a script that is about to use the sums of these gradients, and may not have asked for
    them. The newest Trainer or Module that trains one of them sums all its own."""
    replicas = [one for one in history.watched if isinstance(one, Replica)]
    for replica in replicas:  # a rank that has made no pass has not yet seen any new arrays
        replica.gradients.refresh()
    wanted, owners = set(history.find(arrays)), []
    for gradient in wanted:
        if gradient.marked is None:  # a Module tells which ones it has only in its update
            gradient.fresh = True
    for replica in reversed(replicas):
        if held := wanted & {g for param in replica.params for g in param.state.gradients}:
            owners.append(replica)
            wanted -= held
    for replica in reversed(owners):
        # Under the name of a parameter server's store, a script expects its own gradients.
        is_shared = replica.group.size > 1 and "dist" not in replica.setup.store_type
        if is_shared and replica.gradients.await_sum():
            replica.check_unasked_sum()
            sum_gradients(replica)


class _Step:
    """The three phases that lead to the sums, and what they pass on to each other."""

    def __init__(self, replica: Replica, goal: Goal, following: bool = False) -> None:
        self._replica, self._goal, self._following = replica, goal, following
        self.updates = goal is not Goal.SUM_ONLY
        self._in_join = join.is_open(replica.group)
        self._scatters = self._may_refuse = False
        self._passes = 0
        self._leader: int | None = None  # the first rank with data, once any rank has none

    def find_state(self) -> GradientState:
        """Looks at this rank alone. In a steady step it also starts Horovod's sums, so that they
        travel in the same cycle of Horovod's as the header."""
        replica, gradients = self._replica, self._replica.gradients
        if clock.tracing and not replica.span:
            replica.span = clock.Span("steps", f"step {replica.steps + 1} of {replica.name}")
        replica.before_step(self.updates)
        if self._goal is Goal.SCRIPTS_UPDATE:
            replica.update.expose()
        gradients.begin_step()
        if balancer.awaiting_step:
            balancer.before_sum([one.array for p in replica.params for one in p.state.gradients])
        state = gradients.state()
        self._scatters = self._may_scatter()
        self._passes = idle_ranks.count_passes(gradients.trainable, replica.group.ranks)
        self._may_refuse = idle_ranks.may_refuse(replica.group.ranks, self._passes)
        is_steady = state is GradientState.NEW and gradients.is_connected and not self._may_refuse
        if is_steady and not (self._in_join or is_naive_engine() or self._may_roll_back()):
            gradients.start_early(self._scatters)
        return state

    def agree(self, state: GradientState, batch_size: float) -> Header:
        """Exchanges the header, and returns the sum of all ranks'."""
        outcome = handshake.attend(
            self._replica.group,
            self.note,
            lambda: self._header(state, batch_size),
            self._replica.gradients.dense.raise_earlier_error,
        )
        return self.accept(outcome)

    def sum(self, header: Header) -> None:
        """Queues the sums that are not there yet, and sets the optimizer's scale. In shared memory
        the dense sums are only noted here, and `update` does them in its own pass."""
        replica, gradients, size = self._replica, self._replica.gradients, self._replica.group.size
        if self._may_refuse and self._passes * size < header.passes:
            idle_ranks.check(gradients.trainable, replica.group.ranks, gradients.summed_at)
        if header.all_new == size:
            new, summed = gradients.all_are(GradientState.NEW)
        elif header.all_summed == size and header.last_pass:
            new, summed = gradients.all_are(GradientState.SUMMED)
        else:
            self._choose_passes(header)
            new, summed = gradients.settle(self._following)
        gradients.summed_at = short_batches.now()
        if self._in_join:
            join.before_sum(replica, new, self._leader, self._following)
        rollback = Rollback(gradients.buckets.all) if new and self._may_roll_back() else None
        if new:
            gradients.sum_dense(new, self._scatters and not summed, bool(header.reads_gradients))
            if not self._leaves_last_stage(new):
                gradients.dense.finish()
            for context in gradients.contexts:
                job.current().cores.apply(context)
        gradients.sum_rows(new)
        if rollback:
            rollback.unless_finite(param.state.gradients[0].array for param in new)
        history.passes_since_sum = 0
        if short_batches.note_sum(replica.group.ranks):
            history.after_mark()
        if self._leader is not None:
            join.after_sum(replica, summed, self._leader, self.updates)
        elif not replica.setup.options.check_every:
            replica.drift.before_update(bool(header.suspects_drift))
        if self.updates:
            gradients.bind(summed)
            replica.set_batch_size(header.batch_size, has_followers=self._leader is not None)
        else:
            history.has_sums = True

    def note(self) -> handshake.Note:
        """The part of the header that must be the same on all ranks. Only its digest travels."""
        replica = self._replica
        replica.gradients.refresh()
        own, added = facts.of_optimizer(replica.optimizer)
        own["compression"] = replica.compression
        own["loss scaling"] = replica.overflow_test() is not None
        own["parameters"] = replica.facts.current(replica.gradients.sources)
        what = f"step {replica.steps + 1} of {replica.name}"
        settings = facts.settings_to_follow(replica.optimizer) if self._in_join else {}
        return handshake.Note(
            what if self.updates else f"allreduce_grads in {what}",
            own,
            hints=None if replica.drift.is_doubted else added,
            order=Order(replica.name, self._goal, settings),
        )

    def accept(self, outcome: handshake.Outcome) -> Header:
        """Refuses what cannot work, and makes a new plan if any rank has asked for one."""
        replica, header = self._replica, Header(*outcome.sums.tolist())
        self._leader = outcome.leader
        if header.has_outdated_gradients:
            weights.refuse_outdated_gradients(replica.group, replica.params)
        if outcome.doubt:
            _note_doubt(replica, outcome.doubt)
        if not replica.gradients.is_laid_out:
            replica.lay_out()
        _check_compression(replica)
        if self._in_join:
            join.check_possible(replica, self.updates)
        # A rank that follows sends no numbers, so it could not have asked.
        if header.needs_plan or outcome.leader is not None:
            replica.gradients.connect()
            replica.update.agree()
            replica.drift.watch_arrays()
        replica.gradients.dense.follow_thread()
        return header

    def _header(self, state: GradientState, batch_size: float) -> Header:
        replica = self._replica
        return Header(
            batch_size=batch_size,
            all_new=state is GradientState.NEW,
            all_summed=state is GradientState.SUMMED,
            last_pass=replica.gradients.last_pass(),
            passes=self._passes,
            suspects_drift=replica.drift.suspects,
            needs_plan=not replica.gradients.is_connected or replica.update.has_news,
            # Before its first step has ended, a script has had no chance to show that.
            reads_gradients=history.has_shown_gradients or not replica.has_updated,
            has_outdated_gradients=bool(weights.outdated_gradients(replica.params)),
        )

    def _choose_passes(self, header: Header) -> None:
        gradients, group = self._replica.gradients, self._replica.group
        if header.last_pass:
            module_passes.withdraw_if_older(
                gradients.trainable, gradients.last_pass(), header.last_pass
            )
        else:
            have_all_data = self._leader is None and not gradients.follows_short_batch()
            module_passes.look_for_writes(group, gradients.trainable, have_all_data)

    def _may_roll_back(self) -> bool:
        """Whether the script can see a sum that is not finite, and skip its update."""
        compression = self._replica.gradients.compression
        return self._goal is not Goal.OUR_UPDATE and compression.keeps_residuals

    def _may_scatter(self) -> bool:
        """Whether it is enough for each rank to get the sum of the shard that it updates."""
        replica = self._replica
        if self._goal is not Goal.OUR_UPDATE or replica.update.partition.needs_whole_sum:
            return False
        if self._in_join or replica.gradients.compression.type != "none" or replica.overflow_test():
            return False
        wanted = replica.setup.options.reduce_scatter
        return not replica.group.one_host if wanted is None else wanted

    def _leaves_last_stage(self, new: Sequence[Param]) -> bool:
        """Decides who finishes the sum. In shared memory, an update can do its last stage on the
        way, which saves a pass over the gradients. Nothing may read them in between."""
        is_usual = self._goal is Goal.OUR_UPDATE and new is self._replica.gradients.trainable
        return is_usual and self._replica.overflow_test() is None


def _keep_copies_equal(replica: Replica, updated: Sequence[Param]) -> None:
    if optimizers.is_random(replica.optimizer):  # each rank has drawn other noise
        changed = set(updated)
        for sync in (*replica.copies, replica.weights):
            drawn = [param for param in sync.params if param in changed]
            sync.copy_from(drawn, [0] * len(drawn))
    if several := replica.gradients.on_several_devices:
        lazily = optimizers.is_lazy(replica.optimizer)
        for param in updated:
            if param in several:
                param.spread(lazily)
    every = replica.setup.options.check_every
    if every and replica.steps % every == 0:
        replica.drift.require_identical(f"After step {replica.steps},")


def _note_doubt(replica: Replica, difference: str) -> None:
    """An attribute of an optimizer's subclass may be only a label. If it affects the update,
    replicas show that by drifting, but ranks that each update a part would not."""
    if replica.sharded or replica.gradients.self_summed:
        raise ValueError(
            f"The ranks disagree in the optimizer of {replica.name}: {difference}. Each updates "
            "a part of the model, so give all the same value, or keep it outside the optimizer."
        )
    replica.drift.is_doubted = True


def _check_compression(replica: Replica) -> None:
    compression = replica.gradients.compression
    if replica.compression != compression:
        raise RuntimeError("Set gradient compression before the first step; it cannot change.")
    if compression.keeps_residuals and replica.overflow_test():
        raise ValueError(
            f"Loss scaling cannot be combined with {compression.type} compression: an "
            "overflow would stay in the residual for ever. Use fp16 compression, or none."
        )
