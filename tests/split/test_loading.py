"""Under --split every rank gets one process's batches, and does only its share of the loading."""

import json

import images
import pytest

from . import runs

pytestmark = pytest.mark.xdist_group("loading")  # All share two launches.

SCRIPT = """
import itertools, json, multiprocessing, random, sys, threading, zlib
import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset

found, loads = {}, multiprocessing.Value("i", 0)

def counted(index, draw=random.random):  # A method of the global generator is no state.
    with loads.get_lock():
        loads.value += 1
    return list(range(index % 5 + 1)), index

def padded(samples):
    longest = max(len(words) for words, _ in samples)
    rows = [words + [-1] * (longest - len(words)) for words, _ in samples]
    return mx.nd.array(rows), mx.nd.array([index for _, index in samples])

def noisy(index):
    drawn = np.random.rand(), random.random(), mx.nd.random.uniform(shape=1).asscalar()
    return np.array(drawn, "float32")

def failing(index):
    if index == 6:
        raise KeyError("sample six")
    return np.float32(index)

def plain(batch):
    return list(map(plain, batch)) if isinstance(batch, (list, tuple)) else batch.asnumpy().tolist()

def draws():
    return [np.random.rand(), random.random(), float(mx.nd.random.uniform(shape=1).asscalar())]

def loader(transform, **options):
    return DataLoader(SimpleDataset(range(23)).transform(transform), 7, **options)

np.random.seed(1), random.seed(1), mx.random.seed(1)
WAYS = {"main": {}, "processes": {"num_workers": 1}}
WAYS["threads"] = {"num_workers": 2, "thread_pool": True}
for way, options in WAYS.items():
    words, loads.value = loader(counted, shuffle=True, batchify_fn=padded, **options), 0
    found[f"same: {way}"] = [[plain(batch), draws()] for _ in range(3) for batch in words]
    found[f"loads: {way}"] = loads.value
    first, pairs = next(iter(words)), zip(range(3), words, words)
    found[f"same: {way}, left early"] = [plain(first), [plain(pair[1:]) for pair in pairs], draws()]
    found[f"same: {way}, to the end"] = [plain(batch) for batch in words]
    got = found[f"same: {way}, failing"] = []
    try:
        got += map(plain, loader(failing, sampler=range(22, -1, -1), **options))
    except KeyError as error:
        got.append(repr(error))

own_generator = np.random.RandomState(0)

def from_own(index):
    return np.float32(own_generator.rand())

def seldom(index):
    drawn = own_generator.rand()  # The first batch does not show this.
    return np.float32(drawn if index > 14 else 0)

def numbered(samples, numbers=itertools.count()):
    return mx.nd.array(samples) + 100 * next(numbers)

for way, options in WAYS.items():
    options = {**options, "num_workers": 1} if options else {}  # more would take turns by chance
    for kind in (from_own, seldom):
        drawn = loader(kind, **options)
        found[f"same: {way}, {kind.__name__}"] = [plain(list(drawn)) for _ in range(2)]

class Slots:
    __slots__ = ("count",)

# Its first batch shows nothing of its state, which `kind` chooses.
class Stateful(gluon.data.Dataset):
    def __init__(self, kind):
        self.kind, self.calls, self.visits = kind, 0, np.zeros(23)
        self.ticks = itertools.count() if kind == "iterator" else None
        self.generator, self.late = random.Random(0), Slots()
        self.late.count = 0

    def __len__(self):
        return 23

    def __getitem__(self, index):
        if self.kind == "count":
            self.calls += 1
            return self.calls // 20
        if self.kind == "visits":
            self.visits[index] += 1
            return self.visits[index] - 1
        if self.kind == "slots and a late array":
            self.late.count += index > 6
            self.visits[index] += index > 6
            return self.late.count + 100 * self.visits[index]
        if self.kind == "first share":
            self.visits[0] += index in (0, 8, 12, 20)
            return self.visits[0] * (index > 6)
        if self.kind == "iterator":
            return next(self.ticks) // 20
        return self.generator.random() if index > 14 else 0

for way, options in WAYS.items():
    options = {**options, "num_workers": 1} if options else {}
    late = [] if way == "processes" else ["slots and a late array"]
    for kind in ("count", "visits", "first share", "iterator", "late generator", *late):
        drawn = DataLoader(Stateful(kind).transform(np.float32), 7, **options)
        passes = [sum(plain(list(drawn)), []) for _ in range(2)]
        if (way, kind) == ("processes", "late generator"):
            found["noise: late"] = [[row] * 3 for one in passes for row in one[15:]]
        else:
            found[f"same: {way}, {kind}"] = passes
drawn = loader(np.float32, batchify_fn=numbered, num_workers=1, prefetch=1)
found["same: a batchify function with a state"] = [plain(next(iter(drawn))), plain(list(drawn))]
locked = loader(lambda index: (index, threading.Lock()), batchify_fn=lambda rows: rows[-1][0])
found["same: cannot be pickled"] = list(locked)
found["same: arrays"] = plain(list(DataLoader(ArrayDataset(np.arange(9.0)), 4, shuffle=True)))
native = DataLoader(ArrayDataset(np.arange(9.0), np.arange(9.0)), 4, shuffle=True, num_workers=1)
found["same: arrays by workers"] = [plain(batch) for _ in range(2) for batch in native]
words = loader(counted, batchify_fn=padded)
thread = threading.Thread(target=lambda: found.update({"same: in a thread": plain(list(words))}))
thread.start(), thread.join()
ahead = mx.io.PrefetchingIter(mx.io.NDArrayIter(np.arange(9.0), None, 4, True, "roll_over"))
for epoch in range(3):
    found[f"same: fetched ahead {epoch}"] = [plain(batch.data) for batch in ahead]
    ahead.reset()

for way, options in WAYS.items():
    noise = loader(noisy, **options)
    found[f"noise: {way}"] = [row for _ in range(2) for batch in noise for row in plain(batch)]

class Unseeded(gluon.data.Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(23), 23))

for way, options in WAYS.items():
    found[f"order: {way}"] = sum(map(plain, loader(np.float32, sampler=Unseeded(), **options)), [])

class Drawing(mx.io.NDArrayIter):
    def getdata(self):
        return [mx.nd.array([np.random.rand() for _ in range(500)][:4])]

ahead = mx.io.PrefetchingIter(Drawing(np.arange(40.0), None, 4))
found["alike: drawn ahead"] = [[plain(batch.data), draws()] for batch in ahead]
images = mx.io.ImageRecordIter(
    path_imgrec=sys.argv[1], data_shape=(3, 4, 4), batch_size=16, shuffle=True, rand_crop=True,
    rand_mirror=True, preprocess_threads=4, verbose=False,
)
found["alike: images"] = [zlib.crc32(batch.data[0].asnumpy()) for batch in images]
images.reset()
found["same: labels"] = []
while images.iter_next():
    found["same: labels"].append([plain(images.getlabel()), images.getpad()])
found["alike: draws"] = draws()

from kvstore_hvd import job
everyones = job.running.world.gather_objects(found) if job.running else [found]
if not job.running or job.running.world.rank == 0:
    print(json.dumps(everyones))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """What one process has got, and what each of three ranks has."""
    home = tmp_path_factory.mktemp("loading")
    images.write(home / "images.rec", 70)
    both = (run(home, SCRIPT, home / "images.rec").check() for run in (runs.alone, runs.split))
    (alone,), ranks = (json.loads(run.stdout) for run in both)
    assert len(ranks) == 3
    return alone, ranks


def of_kind(kind, results):
    chosen = {name: value for name, value in results.items() if name.startswith(kind)}
    assert chosen
    return chosen


def test_all_ranks_get_the_same_and_draw_the_same(found):
    _, (first, *others) = found
    for kind in ("same", "alike", "noise", "order"):
        assert [of_kind(kind, other) for other in others] == [of_kind(kind, first)] * 2


def test_batches_errors_and_the_scripts_draws_are_one_processs(found):
    alone, ranks = found
    assert of_kind("same", ranks[0]) == of_kind("same", alone)
    assert alone["same: main, failing"][-1] == "KeyError('sample six')"


def test_each_sample_is_loaded_once(found):
    alone, ranks = found
    for name, loads in of_kind("loads", alone).items():
        shares = [rank[name] for rank in ranks]
        assert loads == 69
        on_trial = 14 if name == "loads: processes" else 4
        assert sum(shares) == loads + on_trial
        assert max(shares) <= 30 + on_trial


def test_transforms_repeat_no_number(found):
    for name, rows in of_kind("noise", found[1][0]).items():
        count = 16 if name == "noise: late" else 46
        assert [len(set(column)) for column in zip(*rows)] == [count] * 3


def test_a_sampler_with_a_generator_of_its_own_loses_no_sample(found):
    for order in of_kind("order", found[1][0]).values():
        assert sorted(order) == list(range(23))
