"""Says which ranks draw the same random numbers and when, and saves and restores it all.

Every process starts from the same seed, and many scripts give all ranks one. Both are wrong for
some draws and right for others, so a rank has several streams of numbers. The one in use sits in
the global generators of MXNet, NumPy and Python, where any operator or script finds it.

    stream      in use                            alike on
    script's    wherever no other is              ranks with the same seed; without a seed, ranks
                                                  that compute one batch together
    weights     in an initializer                 all ranks
    stage       in a Pipeline's blocks            the ranks that share that stage's sliced layers
    slice       between sliced layers             no other rank of the model
    loading     in a data set, under --split      no other rank

A stage's and a slice's stream branch off the one before them when they are first needed, so they
follow from the script's seed. Initializers use the script's stream for each library that the script
has seeded. Nothing is swapped in one process. MXNet has generators for each thread, and so have we.
threads.py says how those of the other threads begin.
"""

from __future__ import annotations

import collections
import contextlib
import random
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.context import Context

from kvstore_hvd import devices
from kvstore_hvd.mxcompat import dropout, generators
from kvstore_hvd.randomness import threads
from kvstore_hvd.randomness.state import State, Stream

_WEIGHTS = "weights"


class _Process:
    """What decides the script's stream."""

    def __init__(self) -> None:
        self.seed: int | None = None  # the latest that the script has given MXNet
        self.origin = 0  # a digest of the first rank's generators when the job began
        self.alike: frozenset[int] = frozenset()  # the ranks that draw as this one does
        self.starts: collections.Counter[frozenset[int]] = collections.Counter()
        self.gpus: set[Context] = set()


class _Thread(threading.local):
    """The other streams."""

    def __init__(self) -> None:
        self.streams: dict[str, Stream] = {}
        self.stage = ""  # the name of the stage's stream, while that is in use
        self.slice: tuple[int, Stream] | None = None  # in use, and so it holds the one before
        self.initializing = False
        self.gpu_seeds = 0  # how many have been given


_process, _thread = _Process(), _Thread()


# The script's stream


def install() -> None:
    generators.watch_seeds(_note_seed)


def start(rank: int, from_first_rank: Callable[[object], Any]) -> None:
    """For the start of a job of several ranks. The weights' stream goes on from where the first
    rank is, so they are what one process would draw. A seed that was given before the plugin was
    loaded cannot be seen, but in this way it still decides all that is drawn."""
    first = State.unpack(from_first_rank(None if rank else State.read().pack()))
    _thread.streams[_WEIGHTS] = Stream(first.branch(_WEIGHTS)._replace(mxnet=first.mxnet))
    _process.origin = first.digests()[0]
    dropout.avoid_cudnn()
    threads.leave_alone()
    draw_as_one([rank])


def draw_as_one(ranks: Iterable[int]) -> None:
    """From now on `ranks`, which all call this, draw the same numbers, and no others draw those."""
    _process.alike = alike = frozenset(ranks)
    _process.starts[alike] += 1
    dropout.seed_cudnn(min(alike))
    name = _process.origin, sorted(alike), _process.starts[alike]
    threads.seed_others(zlib.crc32(f"threads of {name}".encode()) >> 1)
    if threads.is_set_apart():
        _start_anew()
    elif _process.seed is None:
        generators.seed(zlib.crc32(repr(name).encode()) >> 1)
        _start_anew()
    _align_gpus()


def share_batches(ranks: Iterable[int]) -> None:
    """`ranks` compute one batch together, so they must draw alike, and perhaps do already."""
    wanted = frozenset(ranks)
    if len(wanted) > 1 and not wanted <= _process.alike:
        draw_as_one(wanted)


def alike_ranks() -> frozenset[int]:
    return _process.alike


def scripts_seeds() -> tuple[int | None, int | None]:
    """For MXNet and for NumPy, a number that tells seeds apart, or None without a seed."""
    state: Any = np.random.get_state()
    return _process.seed, zlib.crc32(state[1]) if _numpy_is_seeded() else None


def _note_seed(seed: int, for_all_contexts: bool) -> None:
    _process.seed = seed
    threads.leave_alone()
    _start_anew()
    if for_all_contexts:
        _align_gpus()


def _numpy_is_seeded() -> bool:
    """A generator keeps the entropy that it was made from until it is seeded."""
    return np.random.mtrand._rand._bit_generator._seed_seq is None  # type: ignore # noqa: SLF001


def _start_anew() -> None:
    """The streams of noise will branch off again, from what the script's has become."""
    _thread.streams = {name: s for name, s in _thread.streams.items() if name.startswith(_WEIGHTS)}
    _thread.gpu_seeds = 0


# The other streams


@contextlib.contextmanager
def initializing() -> Iterator[None]:
    """For an initializer, which may run in the middle of a forward pass."""
    with contextlib.ExitStack() as stack:
        if not _thread.initializing:
            stack.enter_context(on_slice(None))
            _thread.initializing = True
            stack.callback(setattr, _thread, "initializing", False)
            seeds = zip(("mxnet", "numpy"), scripts_seeds())
            unseeded = [library for library, seed in seeds if seed is None]
            if threads.is_set_apart():
                unseeded = ["mxnet"]  # No seed has reached it, and all threads share NumPy's.
                if _WEIGHTS not in _thread.streams:
                    first = State.read()._replace(mxnet=threads.first_generators())
                    _thread.streams[_WEIGHTS] = Stream(first)
            if weights := _thread.streams.get(_WEIGHTS):
                if _thread.stage:  # the other stages do not draw these
                    weights = _stream(f"{_WEIGHTS} of {_thread.stage}", weights.read)
                weights.swap(unseeded)
                stack.callback(weights.swap, unseeded)
        yield


@contextlib.contextmanager
def in_stage(rank: int) -> Iterator[None]:
    """For the blocks that this rank of a pipeline runs."""
    outer, name = _thread.stage, f"stage {rank}"
    stream = _stream(name, State.read)
    _swap(stream)
    _thread.stage = name
    try:
        yield
    finally:
        use_slice(None)
        _thread.stage = outer
        _swap(stream)


@contextlib.contextmanager
def for_loading(rank: int) -> Iterator[None]:
    """For the samples that this rank loads on behalf of all."""
    stream = _stream(f"loading {rank}", State.read)
    stream.swap()
    try:
        yield
    finally:
        stream.swap()


def use_slice(number: int | None) -> None:
    """What follows is computed on this slice, or with None on whole arrays."""
    if _thread.slice and _thread.slice[0] != number:
        _swap(_thread.slice[1])
        _thread.slice = None
    if not _thread.slice and number is not None:
        stream = _stream(f"slice {number} of {_thread.stage or 'the model'}", State.read)
        _swap(stream)
        _thread.slice = number, stream


@contextlib.contextmanager
def on_slice(number: int | None) -> Iterator[None]:
    before = _thread.slice[0] if _thread.slice else None
    use_slice(number)
    try:
        yield
    finally:
        use_slice(before)


def for_parts(parts: Iterable[int]) -> list[np.random.Generator]:
    """A generator for each part of a whole array, such as a head of attention. It draws the same
    on whichever rank holds that part, so the noise does not depend on the number of ranks."""
    with on_slice(None):
        seed = int(mx.nd.random.randint(0, 2**31 - 1, 1, ctx=mx.cpu()).asscalar())
    return [np.random.default_rng([seed, part]) for part in parts]


def _stream(name: str, parent: Callable[[], State]) -> Stream:
    if name not in _thread.streams:
        _thread.streams[name] = Stream(parent().branch(name))
    return _thread.streams[name]


def _swap(stream: Stream) -> None:
    stream.swap()
    _seed_gpus()


# GPUs. Their generators cannot be read or swapped, so they get a new seed from the stream in use.


def note_context(context: Context) -> None:
    if devices.is_gpu(context) and context not in _process.gpus:
        _process.gpus.add(context)
        _align_gpus()


def _align_gpus() -> None:
    """MXNet adds a GPU's number to the seed, which would part ranks that must draw alike."""
    if len(_process.alike) > 1:
        _seed_gpus()


def _seed_gpus() -> None:
    for gpu in sorted(_process.gpus, key=str):
        _thread.gpu_seeds += 1
        _seed_gpu(gpu, zlib.crc32(generators.read()[:2].data, _thread.gpu_seeds) >> 1)


def _seed_gpu(gpu: Context, seed: int) -> None:
    """MXNet seeds the CPU's generators with it, so those are put back."""
    rows = generators.read()
    generators.seed(seed, gpu)
    generators.write(rows)


# Repeating, saving and restoring


class Snapshot:
    """The noise that is to come, so that it can be drawn once more."""

    _latest = np.empty(0)  # Snapshots share MXNet's 2.5 MB for as long as nothing is drawn.

    def __init__(self) -> None:
        self._stage = _thread.stage
        self._slice = _thread.slice[0] if _thread.slice else None
        with on_slice(None):
            state, streams = State.read(), _thread.streams.items()
            self._slices = {name: s.read() for name, s in streams if name.startswith("slice")}
        if not np.array_equal(state.mxnet, Snapshot._latest):
            Snapshot._latest = state.mxnet
        self._state = state._replace(mxnet=Snapshot._latest)
        self._gpu_seeds = _thread.gpu_seeds
        _seed_gpus()

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Inside, all is drawn as it was after the snapshot. Afterwards, nothing has been drawn."""
        now, stream = dict(vars(_thread)), Stream(self._state)
        stream.swap()
        try:
            _thread.streams = {name: Stream(state) for name, state in self._slices.items()}
            _thread.stage, _thread.slice = self._stage, None
            use_slice(self._slice)
            _thread.gpu_seeds = self._gpu_seeds
            _seed_gpus()
            yield
        finally:
            use_slice(None)
            vars(_thread).update(now)
            _swap(stream)


def capture(gpus: Sequence[Context]) -> dict[str, Any]:
    """For a checkpoint. The CPU's generators go on undisturbed, and each GPU's gets a new seed."""
    use_slice(None)
    seeds = [int(mx.nd.random.randint(0, 2**31 - 1, 1, ctx=gpu).asscalar()) for gpu in gpus]
    for gpu, seed in zip(gpus, seeds):
        _seed_gpu(gpu, seed)
    return {
        **State.read().pack(),
        "gpus": seeds,
        "gpu_seeds": _thread.gpu_seeds,
        "streams": {name: stream.read().pack() for name, stream in _thread.streams.items()},
    }


def restore(saved: dict[str, Any], gpus: Sequence[Context]) -> None:
    """A checkpoint of version 3 has only the script's stream."""
    use_slice(None)
    State.unpack(saved).write()
    for gpu, seed in zip(gpus, saved["gpus"]):
        _seed_gpu(gpu, seed)
    _start_anew()
    _thread.gpu_seeds = saved.get("gpu_seeds", 0)
    for name, packed in saved.get("streams", {}).items():
        _thread.streams[name] = Stream(State.unpack(packed))


def branch(salt: int) -> None:
    """For another layout of ranks, where no saved state is this rank's. Ranks that draw alike go
    on doing so, and no rank repeats the numbers from the start of the run."""
    State.read().branch(str(salt)).write()
    _start_anew()
    _seed_gpus()


def digests() -> list[int]:
    """A number for each library, by which the script's seeds can reach a loader's workers."""
    return State.read().digests()


def seed_thread(digests: Sequence[int], place: Sequence[int]) -> None:
    """Makes what this thread draws by MXNet follow from those, and from the batch's place."""
    threads.leave_alone()
    generators.seed(_batch_seed(digests, 0, place) >> 1)


def seed_shared(digests: Sequence[int], place: Sequence[int]) -> None:
    """The same for NumPy and Python, whose generators all threads share."""
    # By np.random.seed, initializers would take NumPy for seeded by the script.
    np.random.set_state(np.random.RandomState(_batch_seed(digests, 1, place)).get_state())
    random.seed(_batch_seed(digests, 2, place))


def _batch_seed(digests: Sequence[int], library: int, place: Sequence[int]) -> int:
    return np.random.SeedSequence([digests[library], library, *place]).generate_state(1).item()


def run_seeded(
    digests: Sequence[int], place: Sequence[int], load: Callable[..., Any], *arguments: object
) -> Any:
    """The task of a loader's worker."""
    seed_thread(digests, place)
    seed_shared(digests, place)
    return load(*arguments)
