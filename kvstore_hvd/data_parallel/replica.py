"""One rank's copy of a model in training, and the order of events in its step."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd import job, messages, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import facts, states_file, weights
from kvstore_hvd.data_parallel.drift import DriftCheck
from kvstore_hvd.data_parallel.gradients import Gradients, Stock
from kvstore_hvd.data_parallel.passes import PassCheck
from kvstore_hvd.data_parallel.weights import CopySync, WeightSync
from kvstore_hvd.native import clock
from kvstore_hvd.native.packing import FreshFlags
from kvstore_hvd.optim import optimizers
from kvstore_hvd.optim.update import Update
from kvstore_hvd.options import Options, is_naive_engine
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.provenance import history
from kvstore_hvd.reduce.codecs import Compression


class Setup(NamedTuple):
    """What a Trainer or Module has chosen."""

    group: Group
    name: str
    options: Options
    sharded: bool
    compression: Callable[[], Compression]
    store_type: str = "horovod"


class Tally(NamedTuple):
    """The numbers in a step's header, which the ranks add up."""

    batch_size: float
    # Each of these two is one more than the number of trained parameters, or else 0.
    all_new: float  # all of a rank's gradients await their sum
    all_summed: float
    suspects_drift: float
    needs_plan: float  # it has new arrays, or its script has looked at the optimizer's states
    reads_gradients: float
    has_outdated_gradients: float


class Order(NamedTuple):
    """What a rank that has run out of data needs, to take part in another's step."""

    replica: str
    updates: bool
    settings: dict[str, Any]


class Replica:
    """Sums a model's gradients with the other ranks', and updates its weights as they do."""

    def __init__(
        self,
        setup: Setup,
        params: Sequence[Param],
        backward_order: Sequence[int],
        updater: Updater,
        copies: Sequence[tuple[Group, Sequence[Param]]] = (),
    ) -> None:
        """`copies` names other groups in which some of the parameters must stay the same."""
        self.group, self.name, self.sharded = setup.group, setup.name, setup.sharded
        self.params = params
        self.updater = updater
        self.copies = [
            CopySync(group, f"copies {group.next_number('copies')}", held) for group, held in copies
        ]
        replicated = [param for param in params if not param.sums_itself]
        self.weights = WeightSync(setup.group, setup.name, replicated)
        self.gradients = Gradients(setup.group, setup.name, setup.options, setup.sharded)
        self.update = Update(
            updater, setup.group, setup.sharded, setup.options, self.gradients.dense.shared_memory
        )
        self.steps = 0
        self._setup = setup
        self._backward = [params[index] for index in backward_order]
        self._compression = setup.compression()
        self._drift = DriftCheck(setup.group, params)
        self._passes = PassCheck(setup.group, setup.name)
        self._doubted = self._laid_out = self._connected = self._has_updated = False
        self._sources: list[Any] = []
        self._facts = facts.ParameterFacts(params)
        self._on_several_devices: set[Param] = set()
        self._due: list[Param] = []
        self._step_span: clock.Span | None = None
        handshake.offer(self.group, f"{self.name}.states", self._serve_states)
        history.watched[self] = Replica._fresh_flags

    @property
    def optimizer(self) -> Optimizer:
        return self.updater.optimizer

    @property
    def compression(self) -> Compression:
        return self._setup.compression()

    def overflow_test(self) -> Callable[[], bool] | None:
        """Under loss scaling, the function that says whether to skip the update."""
        return None

    def take_first_ranks(self) -> None:
        for sync in (*self.copies, self.weights):
            sync.take_first_ranks()

    @mxcompat.untracked()
    def reduce(self, updates: bool, whole: bool = False) -> None:
        """Sums the gradients that are not sums yet. If it `updates`, the ranks also agree on the
        batch size, and unless the `whole` sum is wanted, a rank may get only its shard."""
        if clock.tracing and not self._step_span:
            self._step_span = clock.Span("steps", f"step {self.steps + 1} of {self.name}")
        self._before_header(updates)
        if whole:
            self.update.expose()
        stock = self.gradients.take_stock()
        scatter = updates and not whole and self._scatters()
        if stock.all_new and self._connected and self._may_start_early():
            # Ahead of the header, so that both travel in the same cycle of Horovod's.
            self.gradients.start_dense(self.gradients.trainable, scatter, early=True)
        outcome = handshake.attend(
            self.group,
            lambda: self._note(updates),
            lambda: self._tally(updates, stock),
            self.gradients.dense.raise_earlier_error,
        )
        self._finish_reduce(outcome, scatter, following=False)
        history.has_sums |= not updates

    def sum_for_script(self) -> None:
        """For a script that is about to use the sums, and may not have asked for them."""
        self._look()
        # Under the name of a parameter server's store, a script expects its own gradients.
        is_shared = self.group.size > 1 and "dist" not in self._setup.store_type
        if is_shared and self.gradients.await_sum():
            self.sum_early()

    def sum_early(self) -> None:
        self.reduce(updates=False)

    @mxcompat.untracked()
    def shadow(self, outcome: handshake.Outcome) -> None:
        """Takes part in a step for which this rank has no data."""
        order = outcome.note.order
        self.weights.unchecked = False
        vars(self.optimizer).update(order.settings)
        leader, own = self.group.ranks[outcome.leader or 0], self.group.ranks[self.group.rank]
        found = self._note(order.updates).facts
        handshake.check_same(
            f"{outcome.note.what}, inside join()", leader, outcome.note.facts, own, found
        )
        self.gradients.take_stock()
        self._finish_reduce(outcome, False, following=True)
        if order.updates:
            self.follow_update()
        history.has_sums |= not order.updates

    def follow_update(self) -> None:
        self.apply(ignore_stale=True)

    @mxcompat.untracked()
    def apply(self, ignore_stale: bool) -> None:
        self.steps += 1
        self._has_updated = True
        self.group.traffic.steps += 1
        self.group.collective_log.steps += 1
        span, self._step_span = self._step_span, None
        overflowed = self.overflow_test()
        if overflowed and overflowed():
            return
        params = self.gradients.due(self._due, ignore_stale)
        self.gradients.mark_used()
        with contextlib.ExitStack() as stack:
            for pager in self.gradients.pagers:
                stack.enter_context(pager.changing())
            self.update.apply(params)
        self.gradients.dense.finish()
        if span:
            span.end(params[0].arrays()[0] if params else None)
        if optimizers.is_random(self.optimizer):
            for sync in (*self.copies, self.weights):
                drawn = [param for param in sync.params if param in set(params)]
                sync.copy_from(drawn, [0] * len(drawn))
        if self._on_several_devices:
            lazily = optimizers.is_lazy(self.optimizer)
            for param in filter(self._on_several_devices.__contains__, params):
                param.spread(lazily)
        every = self._setup.options.check_every
        if every and self.steps % every == 0:
            self._drift.require_identical(f"After step {self.steps},")

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        entered = self.group.ranks not in history.setting_aside
        history.setting_aside.add(self.group.ranks)
        try:
            yield
        finally:
            if entered:
                history.setting_aside.remove(self.group.ranks)

    @mxcompat.untracked()
    def catch_up(self, leader: int | None) -> None:
        """Ends join(): whatever the last rank with data did after its last step holds for all."""
        self._look()
        trainable = self.gradients.trainable
        self.gradients.restore_set_aside(trainable, leader or 0)
        if leader is not None:
            vars(self.optimizer).update(
                self.group.broadcast_object(facts.settings_to_follow(self.optimizer), leader)
            )
            self.weights.copy_from(trainable, [leader] * len(trainable))
            self.gradients.take_sums_of(leader)

    @mxcompat.untracked()
    def lay_out(self) -> None:
        """Finds room for every trainable parameter. The same ones must be so on all ranks."""
        self._look()
        if self._laid_out:
            return
        buckets = self.gradients.buckets
        if not buckets.all:
            self._compression = self._setup.compression()
            dense = any(not param.sparse_grad for param in self.gradients.self_summed)
            if dense and self._compression.type != "none":
                messages.warn("The gradients of sharded parameters travel uncompressed.")
        elif not buckets.fit:
            self.update.release_buckets()
            buckets.clear()
        summed = set(self.gradients.trainable)
        added = buckets.place([p for p in self._backward if p in summed], self._compression)
        self._laid_out = True
        self.update.add(added)

    def restart_update(self) -> None:
        """Divides the states that the updater holds, whole, among the ranks."""
        self.update.restart(self.updater, keep_buckets=self.gradients.buckets.fit)

    def save_states(self, path: str, with_optimizer: bool) -> None:
        states_file.save(self, path, with_optimizer)

    def load_states(self, path: str) -> None:
        states_file.load(self, path)

    def device_id(self) -> int:
        return next((p.arrays()[0].context.device_id for p in self.params if p.ready), 0)

    def states_loaded(self) -> None:
        """For frontends that keep their own reference to the optimizer."""

    def _serve_states(self, requests: dict[int, handshake.Facts]) -> None:
        states_file.serve(self, requests)

    def _fresh_flags(self) -> FreshFlags:
        self._look()
        return self.gradients.flags

    def _look(self) -> None:
        """Notices arrays that have been replaced, as by freezing or a cast."""
        sources = [param.state.sources for param in self.params]
        if len(sources) == len(self._sources) and all(map(operator.is_, sources, self._sources)):
            return
        self._sources, self._laid_out, self._connected = sources, False, False
        self.gradients.track(self.params)
        self._facts.arrays_replaced()
        self._on_several_devices = {param for param in self.params if len(param.arrays()) > 1}

    def _before_header(self, updates: bool) -> None:
        for sync in self.copies:
            multipliers = {
                f"(lr_mult, wd_mult) of copy {place}": param.trainable and param.multipliers()
                for place, param in enumerate(sync.params)
            }
            sync.before_step(
                {**facts.of_optimizer(self.optimizer)[0], **multipliers} if updates else {}
            )
        self._passes.before_step()
        self.weights.unchecked = False
        if self.weights.edits:
            self.weights.send_edits()
        self._look()

    def _may_start_early(self) -> bool:
        return not (is_naive_engine() or self.group.ranks in history.setting_aside)

    def _tally(self, updates: bool, stock: Stock) -> Tally:
        count = len(self.gradients.trainable) + 1
        return Tally(
            batch_size=_inverse(self.optimizer.rescale_grad) if updates else 0,
            all_new=stock.all_new * count,
            all_summed=stock.all_pending * count,
            suspects_drift=self._drift.suspects or self._doubted,
            needs_plan=not self._connected or self.update.has_news,
            # Before its first step has ended, a script has had no chance to show that.
            reads_gradients=history.has_shown_gradients or not self._has_updated,
            has_outdated_gradients=len(weights.outdated_gradients(self.params)),
        )

    def _note(self, updates: bool) -> handshake.Note:
        self._look()
        own, added = facts.of_optimizer(self.optimizer)
        own["compression"] = self._setup.compression()
        own["loss scaling"] = self.overflow_test() is not None
        own["parameters"] = self._facts.current()
        what = f"step {self.steps + 1} of {self.name}"
        joined = self.group.ranks in history.setting_aside
        return handshake.Note(
            what if updates else f"allreduce_grads in {what}",
            own,
            hints=None if self._doubted else added,
            order=Order(
                self.name, updates, facts.settings_to_follow(self.optimizer) if joined else {}
            ),
        )

    def _finish_reduce(self, outcome: handshake.Outcome, scatter: bool, following: bool) -> None:
        tally = Tally(*outcome.sums.tolist())
        gradients, updates = self.gradients, outcome.note.order.updates
        if tally.has_outdated_gradients:
            weights.refuse_outdated_gradients(self.group, self.params)
        if outcome.doubt:
            self._note_doubt(outcome.doubt)
        if not self._laid_out:
            self.lay_out()
        self._check_compression()
        if self.group.ranks in history.setting_aside:
            gradients.check_joinable(updates)
        if tally.needs_plan or outcome.leader is not None:  # a follower's header has no numbers
            gradients.dense.connect()
            self.update.agree()
            self._drift.watch_arrays()
            self._connected = True
        everyones = (len(gradients.trainable) + 1) * self.group.size
        if everyones in (tally.all_new, tally.all_summed):
            self._due = gradients.trainable
            new, pending = (self._due, []) if tally.all_new else ([], self._due)
        else:
            new, pending = gradients.settle(following)
            self._due = sorted([*new, *pending], key=lambda param: param.key)
        if self.group.ranks in history.setting_aside:
            gradients.restore_set_aside(new, outcome.leader or 0)
        if new:
            gradients.start_dense(new, scatter and not pending)
            gradients.end_scatter(bool(tally.reads_gradients))
            if not (updates and new is gradients.trainable and self._update_finishes_sum()):
                gradients.dense.finish()
            gradients.dense.leave_trace()
            gradients.sum_sparse(new)
            for array in new[0].arrays():
                job.current().cores.apply(array.context)
        gradients.sum_tables(following)
        if outcome.leader is not None:
            # Those with data may have clipped the sums, or edited the weights in place.
            gradients.copy_from(outcome.leader, pending)
            if updates:
                self.weights.copy_from(self._due, [outcome.leader] * len(self._due))
        elif not self._setup.options.check_every:
            self._drift.before_update(bool(tally.suspects_drift))
        if updates:
            gradients.bind(pending)
            self.optimizer.rescale_grad = self.group.size / tally.batch_size

    def _note_doubt(self, difference: str) -> None:
        """An attribute of a subclass may be only a label. If it affects the update, replicas show
        that by drifting, but ranks that each update a part would not."""
        if self.sharded or self.gradients.self_summed:
            raise ValueError(
                f"The ranks disagree in the optimizer of {self.name}: {difference}. Each updates "
                "a part of the model, so give all the same value, or keep it outside the optimizer."
            )
        self._doubted = True

    def _update_finishes_sum(self) -> bool:
        return self.update.partition.finishes_sum and self.overflow_test() is None

    def _scatters(self) -> bool:
        wanted = self._setup.options.reduce_scatter
        return (
            not self.update.partition.needs_whole_sum
            and (not self.group.one_host if wanted is None else wanted)
            # These need the whole sum on every rank.
            and self._compression.type == "none"
            and self.overflow_test() is None
            and self.group.ranks not in history.setting_aside
        )

    def _check_compression(self) -> None:
        if self._setup.compression() != self._compression:
            raise RuntimeError("Set gradient compression before the first step; it cannot change.")
        if self._compression.keeps_residuals and self.overflow_test():
            raise ValueError(
                f"Loss scaling cannot be combined with {self._compression.type} compression: an "
                "overflow would stay in the residual for ever. Use fp16 compression, or none."
            )


def sum_before_step(arrays: Sequence[NDArray]) -> None:
    """Has the newest Trainer or Module that trains each of these gradients sum its own."""
    wanted, owners = set(history.find(arrays)), []
    for gradient in wanted:
        if gradient.marked is None:  # a Module tells which ones it has only in its update
            gradient.fresh = True
    for replica in reversed(list(history.watched)):
        if wanted and isinstance(replica, Replica):
            held = wanted & {g for param in replica.params for g in param.state.gradients}
            if held:
                owners.append(replica)
                wanted -= held
    for replica in reversed(owners):
        replica.sum_for_script()


def _inverse(rescale: Any) -> float:
    number = float(rescale.asnumpy().item() if hasattr(rescale, "asnumpy") else rescale)
    return 1 / number if number else math.inf
