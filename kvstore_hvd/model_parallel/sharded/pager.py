"""Decides which of a store's sharded weights are whole, and when.

To gather weights, a rank makes a request, which the others serve in whichever collective call they
come to next. So the ranks may take different branches, and make different numbers of passes. Every
rank loads all that any has asked for, and frees at once what it does not need.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.model_parallel.sharded.transport import Transport
from kvstore_hvd.model_parallel.sharded.whole import Loan, Whole
from kvstore_hvd.mxcompat.autograd import set_fresh_grad
from kvstore_hvd.options import Options
from kvstore_hvd.params import short_batches
from kvstore_hvd.params.provenance import zero
from kvstore_hvd.plans.layout import consecutive_runs

if TYPE_CHECKING:
    from kvstore_hvd.model_parallel.sharded.parameter import ShardedParameter

# Weights travel together up to this size, and so much may stay whole between two reads.
RUN_BYTES = 8 << 20
_ADVICE = "every rank must get to a collective call meanwhile, such as kv.barrier()"


class Pager:
    """Making one is a collective call."""

    def __init__(self, group: Group, options: Options) -> None:
        self.group, self.name = group, f"sharded model {group.next_number('sharded model')}"
        self.transport = Transport(group, self.name, options)
        self.parameters: weakref.WeakValueDictionary[int, ShardedParameter]
        self.parameters = weakref.WeakValueDictionary()
        self.numbers, self._clock = itertools.count(), itertools.count(1)
        # What a read finds without a request, oldest first. It is the same on all ranks, so that
        # ranks which run the same code stay in step, and none sees another's write too early.
        self._recent: dict[Whole, None] = {}
        self._loaded: set[Whole] = set()  # these, and those that the script holds
        self._used: weakref.WeakSet[Whole] = weakref.WeakSet()  # by backward passes, of late
        self._last_read: Whole | None = None
        self._summing: list[tuple[list[Whole], list[Whole]]] = []  # each run, and its gradients
        self._adding: set[Whole] = set()
        self._has_trimmed = False
        # While MXNet 2.0 traces a block, it may run any operator later, to learn a shape.
        self.traced_loans: list[Loan] = []
        self._trace: NDArray | None = None  # of the last backward pass
        handshake.offer(group, f"{self.name}.forward", self._serve_forward)
        handshake.offer(group, f"{self.name}.backward", self._serve_backward)

    def read(self, whole: Whole) -> None:
        """For a script that is about to get the weight itself."""
        previous, self._last_read, whole.last_use = self._last_read, whole, next(self._clock)
        was_expected = previous is not None and previous.next_read == whole.number
        if previous is not None and previous is not whole:
            previous.next_read = whole.number
        if whole not in self._recent or whole.is_shard_lent:
            wanted = self._with_successors(whole) if was_expected else [whole]
            self._request("forward", f"reading '{whole.label}'", wanted, keep=True)
        self.transport.watch(whole)

    @contextlib.contextmanager
    def graph(self, wholes: Sequence[Whole], by_last_use: Sequence[Whole]) -> Iterator[None]:
        """Around the call of a graph, which takes all these weights at once, in this order."""
        for whole in by_last_use:
            whole.last_use = next(self._clock)
        try:
            self._request("forward", f"a forward pass from '{wholes[0].label}'", wholes)
            yield
        finally:
            self._free_unused(wholes)
            self.transport.room.set_queuing_thread(0)

    @contextlib.contextmanager
    def backward(self, reached: Sequence[Whole], trained: Sequence[Whole]) -> Iterator[None]:
        """Around a backward pass that may read these weights, and writes the `trained` ones'
        gradients. MXNet tells of an error only those who wait, so this waits for the pass
        before."""
        if self._trace is not None:
            trace, self._trace = self._trace, None
            self.group.wait(trace, f"the gradients of {self.name}")
        if not self._has_trimmed:
            # malloc would keep the memory of the whole tensors that were initialized or loaded.
            self._has_trimmed = True
            ctypes.CDLL(None).malloc_trim(0)
        self._used.update(reached)
        wholes = sorted(reached, key=lambda whole: (whole.last_use, whole.number))
        numbers = sorted(whole.number for whole in trained)
        try:
            self._request("backward", "a backward pass", wholes, trained=numbers)
            yield
        finally:
            self._finish_backward()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """A collective call, around a change to the shards. Weights that the script holds
        follow."""
        self.write_back()
        yield
        while self._used:
            self._used.pop().forget_old_names()
        self._recent.clear()
        self._free_unused(list(self._loaded))
        held = sorted(whole.number for whole in self._loaded)
        if self.group.sum_numbers([len(held)], f"the weights in use of {self.name}")[0]:
            wholes = self._union(self.group.gather_objects(held))
            self._load(wholes)
            self._free_unused(wholes)

    @mxcompat.untracked()
    def write_back(self) -> None:
        """Puts the script's writes to whole weights into the shards."""
        self.transport.write_back(list(self._loaded))

    def forget(self, whole: Whole) -> None:
        """The next read gathers it anew."""
        self._recent.pop(whole, None)
        self._free_unused([whole])
        self.transport.write_back([whole])

    def _with_successors(self, first: Whole) -> list[Whole]:
        """Those that the script read next the last time, as far as they travel with it."""
        wanted, total = {first: None}, first.weight.bytes
        parameter = self.parameters.get(first.next_read)  # type: ignore[arg-type]
        while parameter and (whole := parameter.whole) not in wanted:
            total += whole.weight.bytes
            if total > max(RUN_BYTES, first.weight.bytes * 9 // 8):
                break
            wanted[whole], parameter = None, self.parameters.get(whole.next_read)  # type: ignore[arg-type]
        return list(wanted)

    @mxcompat.untracked()
    def _request(self, service: str, what: str, wholes: Sequence[Whole], **more: object) -> None:
        content = {
            "weights": [whole.number for whole in wholes],
            "loans": sum(whole.shard_loans for whole in wholes),
            **more,
        }
        what = f"{what} of {self.name} ({_ADVICE})"
        # A rank that is still in its forward pass would take this backward pass for one too many.
        waits = service == "backward"
        handshake.request(self.group, what, f"{self.name}.{service}", content, waits)

    @mxcompat.untracked()
    def _serve_forward(self, requests: dict[int, handshake.Facts]) -> None:
        wholes = self._begin(requests)
        kept = self._union(r["weights"] for r in requests.values() if r.get("keep"))
        self._evict(but=kept)
        self._load(wholes)
        self._recent.update(dict.fromkeys(kept))
        own = requests.get(self.group.rank, {})
        in_graph = set() if own.get("keep") else set(own.get("weights", ()))
        self._free_unused([whole for whole in wholes if whole.number not in in_graph])
        if not in_graph:
            self.transport.room.set_queuing_thread(0)

    @mxcompat.untracked()
    def _serve_backward(self, requests: dict[int, handshake.Facts]) -> None:
        wholes = self._begin(requests)
        self._recent.clear()
        self._free_unused(list(self._loaded))
        writers: dict[int, set[int]] = {}
        for rank, request in requests.items():
            for number in request["trained"]:
                writers.setdefault(number, set()).add(rank)
        everyone = len(requests) == self.group.size
        summed = [whole for whole in wholes if whole.number in writers]
        self._adding = {one for one in summed if self._adds(one, writers[one.number], everyone)}
        for run in reversed(_runs(wholes)):
            gradients = [whole for whole in run if whole.number in writers]
            self.transport.load(run, gradients)
            self._loaded.update(run)
            # Beside a frozen weight, oneDNN leaves a bias's gradient as it is.
            unwritten = [
                whole
                for whole in gradients
                if whole.is_vector or self.group.rank not in writers[whole.number]
            ]
            zero(whole.gradient.array for whole in unwritten)
            self._summing.append((run, gradients))
        if self.group.rank not in requests:
            self._finish_backward()

    @mxcompat.untracked()
    def _finish_backward(self) -> None:
        runs, self._summing, last = self._summing, [], None
        for run, gradients in runs:
            self._free_unused(run)
            parameters = [self.parameters[whole.number] for whole in gradients]
            frozen = [w for w, p in zip(gradients, parameters) if not mxcompat.grads_of(p)]
            self.transport.free_gradients(frozen)  # since the forward pass
            trained = list(filter(mxcompat.grads_of, parameters))
            wholes = [whole for whole in gradients if whole not in frozen]
            shards = [mxcompat.legacy(mxcompat.grads_of(p)[0]) for p in trained]
            self.transport.sum(wholes, shards, [whole in self._adding for whole in wholes])
            for parameter in trained:
                set_fresh_grad(mxcompat.data_of(parameter)[0], True)
            last = shards[-1] if shards else last
        if last is not None:
            self._trace = last.reshape(-1)[:1].copy()
        self._adding = set()
        self.transport.room.set_queuing_thread(0)

    def _adds(self, whole: Whole, writers: set[int], everyone: bool) -> bool:
        """A pass replaces the gradient of the one before, as in one process. But ranks that make
        different numbers of passes may reach a weight in different ones."""
        parameter = self.parameters[whole.number]
        is_unused = mxcompat.has_fresh_grad(mxcompat.data_of(parameter)[0])
        if short_batches.marks_since(self.group.ranks, whole.summed_at):  # of an earlier batch
            whole.contributors = set()
        whole.summed_at = short_batches.now()
        others = whole.contributors - writers if is_unused and not everyone else set()
        if parameter.grad_req != "add" and others and writers & whole.contributors:
            raise RuntimeError(
                f"Only some ranks make this backward pass, and it would replace their part of the "
                f"gradient of '{whole.label}', which is sharded and so is summed already. Make the "
                'same number of passes on all ranks, or use grad_req="add".'
            )
        whole.contributors = writers | others
        return parameter.grad_req == "add" or bool(others)

    def _begin(self, requests: dict[int, handshake.Facts]) -> list[Whole]:
        for rank, request in requests.items():
            wholes = self._union([request["weights"]])
            if request["loans"] != sum(whole.shard_loans for whole in wholes):
                raise RuntimeError(
                    f"Rank {self.group.ranks[rank]} reads '{wholes[0].label}' and the weights "
                    "after it, but has not called own_shard() on them as often as rank "
                    f"{self.group.ranks[self.group.rank]}. All ranks must make the same calls, "
                    "once all have finished their passes, as after kv.barrier()."
                )
        self.transport.room.set_queuing_thread(threading.get_native_id())
        return self._union(request["weights"] for request in requests.values())

    def _union(self, lists: Iterable[Iterable[int]]) -> list[Whole]:
        numbers = dict.fromkeys(itertools.chain.from_iterable(lists))
        if not all(map(self.parameters.__contains__, numbers)):
            raise RuntimeError(
                f"Another rank uses a sharded model that rank {self.group.ranks[self.group.rank]} "
                "has dropped. Keep it on all ranks until all have finished with it."
            )
        return [self.parameters[number].whole for number in numbers]

    def _load(self, wholes: Sequence[Whole]) -> None:
        for run in _runs(wholes):
            self.transport.load(run)
        self._loaded.update(wholes)

    def _evict(self, but: Sequence[Whole]) -> None:
        for whole in but:
            self._recent.pop(whole, None)
        total = sum(whole.weight.bytes for whole in self._recent)
        for whole in list(self._recent):
            if total > RUN_BYTES:
                total -= whole.weight.bytes
                del self._recent[whole]
        self._free_unused(list(self._loaded.difference(but)))

    @mxcompat.untracked()
    def _free_unused(self, wholes: Sequence[Whole]) -> None:
        loaded = [whole for whole in wholes if whole in self._loaded]
        unused = [whole for whole in loaded if not (whole.is_lent or whole in self._recent)]
        for run in _runs(unused):
            self.transport.free(run)
        self._loaded.difference_update(unused)


def _runs(wholes: Sequence[Whole]) -> list[list[Whole]]:
    spans = consecutive_runs([whole.weight.bytes for whole in wholes], RUN_BYTES)
    return [list(wholes[start:stop]) for start, stop in spans]
