"""One rank's copy of a model in training: the parts that a step works on. step.py has the step."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple

from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import facts
from kvstore_hvd.data_parallel.drift import DriftCheck
from kvstore_hvd.data_parallel.gradients import Gradients
from kvstore_hvd.data_parallel.sampler_check import SamplerCheck
from kvstore_hvd.data_parallel.states_file import StatesFile
from kvstore_hvd.data_parallel.weights import CopySync, WeightSync
from kvstore_hvd.native import clock
from kvstore_hvd.optim.update import Update
from kvstore_hvd.options import Options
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


class Replica(abc.ABC):
    """The weights, gradients and update of a Trainer or a Module, each of which has a subclass."""

    def __init__(
        self,
        setup: Setup,
        params: Sequence[Param],
        backward_order: Sequence[int],
        updater: Updater,
        copies: Sequence[tuple[Group, Sequence[Param]]] = (),
    ) -> None:
        """`copies` names other groups in which some of the parameters must stay the same."""
        group, name, options, sharded = setup.group, setup.name, setup.options, setup.sharded
        self.setup, self.params = setup, params
        self.group, self.name, self.sharded = group, name, sharded
        self.copies = [
            CopySync(other, f"copies {other.next_number('copies')}", held) for other, held in copies
        ]
        self.weights = WeightSync(group, name, [p for p in params if not p.sums_itself])
        backward = [params[index] for index in backward_order]
        self.gradients = Gradients(group, name, options, sharded, params, backward)
        self.update = Update(updater, group, sharded, options, self.gradients.dense.shared_memory)
        self.drift = DriftCheck(group, params)
        self.facts = facts.ParameterFacts(params)
        self.steps = 0
        self.has_updated = False  # in this process, whereas a checkpoint restores `steps`
        self.span: clock.Span | None = None  # of the step that is under way, for a timeline
        self._samplers = SamplerCheck(group, name)
        self._states_file = StatesFile(group, name, sharded, params, self.update)
        handshake.offer(group, self._states_file.service, self._serve_states)
        history.watched[self] = lambda replica: replica.gradients.fresh_flags()

    @property
    def updater(self) -> Updater:
        return self.update.updater

    @property
    def optimizer(self) -> Optimizer:
        return self.update.updater.optimizer

    @property
    def compression(self) -> Compression:
        return self.setup.compression()

    def take_first_ranks(self) -> None:
        for sync in (*self.copies, self.weights):
            sync.take_first_ranks()

    def before_step(self, updates: bool) -> None:
        """Tells the other ranks what the script has done on this one since the last step."""
        for sync in self.copies:
            sync.before_step(facts.of_copies(self.optimizer, sync.params) if updates else {})
        self._samplers.before_step()
        self.weights.unchecked = False
        if self.weights.edits:
            self.weights.send_edits()
        self.gradients.refresh()

    def set_batch_size(self, total: float, has_followers: bool) -> None:
        """`total` is the sum of what the ranks have given to this step."""
        self.optimizer.rescale_grad = self.group.size / total
        self._samplers.count(total if self.setup.options.average else total / self.group.size)

    def count_step(self) -> None:
        self.steps += 1
        self.has_updated = True
        self.group.traffic.steps += 1
        self.group.collective_log.steps += 1

    @mxcompat.untracked()
    def lay_out(self) -> None:
        """Finds room for every trainable parameter. The same ones must be so on all ranks."""
        self.gradients.refresh()
        if self.gradients.is_laid_out:
            return
        if not self.gradients.buckets.fit:
            self.update.release_buckets()
        self.update.add(self.gradients.lay_out(self.compression))

    @mxcompat.untracked()
    def lay_out_as(self, saved: Mapping[int, float]) -> None:
        """The layout decides the order of a sum, and depends on when each parameter was first
        trained. So a load places them in the saved run's rounds, whether or not they are frozen."""
        gradients, buckets = self.gradients, self.gradients.buckets
        gradients.refresh()
        dense = (p for p in self.params if p.ready and not (p.sums_itself or p.sparse_grad))
        keys = [param.key for param in dense if param.key in saved and all(param.arrays()[0].shape)]
        numbers = sorted({saved[key] for key in keys})
        rounds = {key: numbers.index(saved[key]) for key in keys}
        if rounds == buckets.rounds and buckets.fit:
            return
        if buckets.all:
            self.update.release_buckets()
            buckets.clear()
        for last in range(len(numbers)):
            so_far = {key for key, number in rounds.items() if number <= last}
            self.update.add(gradients.lay_out(self.compression, so_far))
        gradients.is_laid_out = gradients.is_connected = False

    def restart_update(self, updater: Updater | None = None) -> None:
        """Divides the states that the updater holds, whole, among the ranks."""
        updater = self.updater if updater is None else updater
        self.update.restart(updater, keep_buckets=self.gradients.buckets.fit)

    def save_states(self, path: str, with_optimizer: bool) -> None:
        self._states_file.save(path, with_optimizer, self.steps)

    def load_states(self, path: str) -> None:
        self._states_file.request_load(path)

    @mxcompat.untracked()
    def _serve_states(self, requests: dict[int, handshake.Facts]) -> None:
        self._states_file.load(requests)
        self.states_loaded()
        self.restart_update()

    # What differs between a Trainer and a Module.

    @abc.abstractmethod
    def follow(self, outcome: handshake.Outcome) -> None:
        """Inside join(), takes part in a step for which this rank has no data."""

    def overflow_test(self) -> Callable[[], bool] | None:
        """Under loss scaling, the function that says whether to skip the update."""
        return None

    def check_unasked_sum(self) -> None:  # noqa: B027
        """Raises if the gradients must not be summed before the script asks for that."""

    def states_loaded(self) -> None:  # noqa: B027
        """A states file may have brought another optimizer."""
