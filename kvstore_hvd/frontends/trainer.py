"""The replica behind a gluon.Trainer."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Callable, cast

import numpy as np
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from kvstore_hvd import messages, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import join, step
from kvstore_hvd.data_parallel.replica import Replica, Setup
from kvstore_hvd.errors import MXNetTypeError
from kvstore_hvd.frontends import agreement, gradient_reads, registry
from kvstore_hvd.frontends.gluon_param import CREATION_NUMBER, GluonParam, RepeatedParam
from kvstore_hvd.frontends.horovod_trainer import attach, overrides
from kvstore_hvd.frontends.untrained import UntrainedCheck
from kvstore_hvd.mxcompat import amp, methods, trainers
from kvstore_hvd.mxcompat.optimizers import as_number, batch_size_of
from kvstore_hvd.optim import split_tensors
from kvstore_hvd.params.placement import placement_of, split_over
from kvstore_hvd.params.provenance import history
from kvstore_hvd.plans.matching import Description
from kvstore_hvd.reduce.codecs import Compression
from kvstore_hvd.store import Horovod, internals


class TrainerReplica(Replica):
    """Stands in for the parts of a Trainer that talk to a store, and calls those that a subclass
    has replaced when MXNet would."""

    params: list[GluonParam]

    def __init__(
        self,
        trainer: Trainer,
        store: Horovod,
        given: Mapping[str, Parameter] | Sequence[Parameter],
        update_on_kvstore: bool | None,
    ) -> None:
        # With no cycle, a dropped Trainer goes at the same moment on all ranks.
        self._trainer, self.store = weakref.ref(trainer), store
        own = Compression.read(asked) if (asked := trainers.compression(trainer)) else None
        group = internals(store).group
        setup = Setup(
            group,
            f"trainer {handshake.unique_number(group, 'trainer')}",
            internals(store).options,
            registry.wants_sharding(store, update_on_kvstore) and _can_shard(trainer),
            lambda: own or internals(store).keys.compression,
            store.type,
        )
        if setup.sharded:
            gradient_reads.install()
        _check_placements(trainer, store)
        names = {id(p): name for name, p in given.items()} if hasattr(given, "items") else {}
        described = [_describe(p, names.get(id(p), p.name)) for p in trainers.parameters(trainer)]
        first, order = agreement.agree(
            setup, trainers.optimizer(trainer), described, listed=not names
        )

        # From here on every rank numbers the parameters as rank 0 does.
        ordered = trainers.reorder_parameters(trainer, order)
        keys = {id(p): key for key, p in reversed(list(enumerate(ordered)))}
        params = [
            (GluonParam if keys[id(p)] == key else RepeatedParam)(key, first[key].name, p)
            for key, p in enumerate(ordered)
        ]
        backward = sorted(range(len(first)), key=lambda key: first[key].created, reverse=True)
        copies = _copies([params[key] for key in backward], store)
        super().__init__(setup, params, backward, trainers.updater(trainer), copies)
        self._summed_at: int | None = None
        self._latest_scale: tuple[int, float | None] = history.passes, None
        self._untrained = UntrainedCheck(group, self.name)
        internals(store).keys.lent.update({param.key: param for param in params})
        internals(store).trained_by(self)

        trainers.attach_store(trainer, store, self.sharded)
        attach(trainer, self)
        self.take_first_ranks()

    @property
    def trainer(self) -> Trainer:
        return cast(Trainer, self._trainer())

    def step(self, batch_size: float | NDArray, ignore_stale_grad: bool = False) -> None:
        if overrides(self.trainer, methods.ALLREDUCE_GRADS):
            self._share_loss_scale()
            trainers.rescale(self.trainer, as_number(batch_size))
            trainers.allreduce_grads(self.trainer)
            self._step_as_scaled(ignore_stale_grad)
        else:
            self.finish_step(batch_size, ignore_stale_grad)

    def finish_step(self, batch_size: float | NDArray, ignore_stale_grad: bool = False) -> None:
        """`Trainer.update`. It is a whole step too, since a step sums only what is no sum yet."""
        trainer = self.trainer
        self._share_loss_scale()
        if overrides(trainer, methods.UPDATE) or overrides(trainer, methods.RESCALE_GRAD):
            trainers.rescale(trainer, as_number(batch_size))
            self._step_as_scaled(ignore_stale_grad)
            return
        # The Trainer's own scale is 1, unless the script has chosen one or scales its loss.
        scale = as_number(amp.gradient_scale(trainer))
        step.run(self, as_number(batch_size) / scale if scale else math.inf, ignore_stale_grad)

    def reduce_and_apply(self, ignore_stale_grad: bool = False) -> None:
        """The Trainer's private update, which is given no batch size."""
        if self._summed_at == history.passes:
            step.update(self, ignore_stale_grad)
        else:
            step.run(self, batch_size_of(trainers.optimizer(self.trainer)), ignore_stale_grad)

    def allreduce_grads(self) -> None:
        self._share_loss_scale()
        step.sum_gradients(self)

    def follow(self, outcome: handshake.Outcome) -> None:
        if step.follow(self, outcome):
            with mxcompat.untracked():
                self._run_trainers_update(ignore_stale_grad=True)

    def before_step(self, updates: bool) -> None:
        updater = trainers.updater(self.trainer)
        if updater is not self.updater:  # the script has made a new optimizer
            self.restart_update(updater)
        self._untrained.before_step()
        super().before_step(updates)

    def check_unasked_sum(self) -> None:
        if overrides(self.trainer, methods.ALLREDUCE_GRADS):
            raise RuntimeError(
                f"{type(self.trainer).__name__} has its own {methods.ALLREDUCE_GRADS}, which "
                "step() would run on gradients that clipping has summed. Call allreduce_grads(), "
                "clip, and then call update()."
            )

    def states_loaded(self) -> None:
        trainers.set_optimizer(self.trainer, self.optimizer)

    def overflow_test(self) -> Callable[[], bool] | None:
        scaler = trainers.loss_scaler(self.trainer)
        return scaler and functools.partial(scaler.has_overflow, trainers.parameters(self.trainer))

    def _share_loss_scale(self) -> None:
        """A rank that has made no pass has not been told the scale by `amp.scale_loss`."""
        group = self.group
        if not trainers.loss_scaler(self.trainer) or group.size == 1 or join.is_open(group):
            return
        scale, (passes, earlier) = amp.gradient_scale(self.trainer), self._latest_scale
        # By identity, since it sets a new number even where the scale has not changed.
        was_told = history.passes > passes and scale is not earlier
        own = was_told, was_told * as_number(scale)
        note = handshake.Note(f"the loss scaling of {self.name} (all ranks or none use it)", {})
        count, total = handshake.attend(group, lambda: note, own).sums.tolist()
        if count and not was_told:
            amp.set_gradient_scale(self.trainer, total / count)
        self._latest_scale = history.passes, amp.gradient_scale(self.trainer)

    def _step_as_scaled(self, ignore_stale_grad: bool) -> None:
        """A subclass's code may have changed the optimizer's scale, so we read it from there."""
        batch_size = batch_size_of(trainers.optimizer(self.trainer))
        if overrides(self.trainer, methods.UPDATE):
            step.sum_gradients(self, batch_size)
            self._run_trainers_update(ignore_stale_grad)
        else:
            step.run(self, batch_size, ignore_stale_grad)

    def _run_trainers_update(self, ignore_stale_grad: bool) -> None:
        """On gradients that have been summed for it."""
        self._summed_at = history.passes
        history.has_sums = True  # a subclass may use them up without us
        try:
            trainers.update(self.trainer, ignore_stale_grad)
        finally:
            self._summed_at = None


def refuse_sharded_parameters(trainer: Trainer) -> None:
    """For a Trainer on a store that is not ours."""
    for parameter in trainers.parameters(trainer):
        if (ranks := placement_of(parameter).sharded_over) and ranks.size > 1:
            raise ValueError(
                f"'{parameter.name}' is sharded over the ranks of a Horovod store. Give the "
                "Trainer that same store as its kvstore."
            )


def _can_shard(trainer: Trainer) -> bool:
    replaced = [
        name for name in (methods.ALLREDUCE_GRADS, methods.UPDATE) if overrides(trainer, name)
    ]
    if replaced:
        messages.warn(
            f"{type(trainer).__name__} has its own {replaced[0]}, which may need the whole "
            "optimizer, so that is not sharded. Every rank runs all of it."
        )
    return not replaced


def _describe(parameter: Parameter, name: str) -> Description:
    kinds = mxcompat.stype_of(parameter), mxcompat.grad_stype_of(parameter)
    if "csr" in kinds:
        raise MXNetTypeError(
            f"'{name}' has a {kinds[0]} weight and a {kinds[1]} gradient. CSR is not supported. "
            "Use row_sparse or dense."
        )
    kind = np.dtype(parameter.dtype).name
    if kinds != ("default", "default"):
        kind += f", {kinds[0]} weight, {kinds[1]} gradient"
    shape = tuple(data[0].shape) if (data := mxcompat.data_of(parameter)) else None
    if shape and placement_of(parameter).sharded_over:
        shape = placement_of(parameter).whole_shape
    return Description(name, getattr(parameter, CREATION_NUMBER, 0), shape, kind)


def _check_placements(trainer: Trainer, store: Horovod) -> None:
    for parameter in trainers.parameters(trainer):
        placement_of(parameter).check_summed_over(internals(store).group)
    optimizer = trainers.optimizer(trainer)
    for parameter in trainers.parameters(trainer):
        sparse = mxcompat.grad_stype_of(parameter) != "default"
        if placement_of(parameter).holders and split_tensors.refuses(optimizer, sparse):
            raise ValueError(
                f"{type(optimizer).__name__} scales each update by a norm of the whole tensor, "
                f"but '{parameter.name}' is sliced. Use an element-wise optimizer, such as Adam, "
                "or for dense gradients MXNet's own LARS, LAMB or fused LANS."
            )


def _copies(params: Sequence[GluonParam], store: Horovod) -> list[tuple[Group, list[GluonParam]]]:
    """The groups, other than the store's, whose ranks hold some of the same weights."""
    ties: dict[tuple[int, ...], tuple[Group, list[GluonParam]]] = {}
    for param in params:
        holders = param.placement.copies
        if holders and param.trainable:
            ties.setdefault(holders.ranks, (holders, []))[1].append(param)
    slices = split_over(param.placement for param in params) or internals(store).tensor_group
    unsliced = [param for param in params if not split_over([param.placement])]
    return [*(ties[ranks] for ranks in sorted(ties)), *([(slices, unsliced)] if slices else [])]
