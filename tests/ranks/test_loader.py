"""The ranks' parts of a DistributedLoader make up one process's batches, also after a resume."""

import collections
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import images
import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    Side,
    SparseEmbedding,
    amp,
    array,
    assert_close,
    compare,
    mlp,
    only_mxnet_1,
    scale_losses,
    sequence,
    weights,
)
from mxnet import autograd, gluon
from mxnet.gluon.contrib import estimator
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset

from kvstore_hvd import (
    DistributedLoader,
    DistributedSampler,
    Mesh,
    checkpoint,
    reduce_metric,
    shard_parameters,
)
from kvstore_hvd.mxcompat.metrics import metric
from kvstore_hvd.nn import ShardedEmbedding, SyncBatchNorm
from kvstore_hvd.params import short_batches
from kvstore_hvd.randomness import draw_log
from kvstore_hvd.training.loader import parts

pytestmark = pytest.mark.ranks(3)
NUMBERS = np.arange(1, 24, dtype="float32")
Pair = collections.namedtuple("Pair", "numbers rest")


class InPlace:
    """Shuffles when it is made, and again in each pass. A batch has fewer samples than ranks."""

    def __init__(self, shuffle):
        order, self.shuffle = np.random.permutation(23).tolist(), shuffle
        self.batches = [order[a:b] for a, b in zip((0, 7, 9, 13, 14), (7, 9, 13, 14, 23))]

    def __iter__(self):
        self.shuffle(self.batches)
        return iter(self.batches)


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(np.random.randint(1 << 30))

    def __iter__(self):
        return iter(np.array_split(self.generator.permutation(23), 4))


class Lazy:
    def __iter__(self):
        return (np.random.randint(23, size=random.randint(3, 6)) for _ in range(5))


class Nested:
    def __iter__(self):
        for chosen in np.array_split(np.random.permutation(NUMBERS), [5, 7, 16]):
            yield Pair(array(chosen), {"names": list(map(str, chosen)), "also": [chosen, "a tag"]})


def dataset():
    return SimpleDataset(NUMBERS).transform(np.float32)


def array_iter(handle):
    return mx.io.NDArrayIter(NUMBERS, -NUMBERS, 5, shuffle=True, last_batch_handle=handle)


def sentences():
    words = [[number] * (2 + int(number) % 2) for number in NUMBERS]
    return mx.rnn.BucketSentenceIter(words, 4, [2, 3], layout="TN")


THREAD = {"num_workers": 1, "thread_pool": True}
SOURCES = {
    "shuffled": lambda: DataLoader(dataset(), 7, shuffle=True),
    "rolled over": lambda: DataLoader(dataset(), 5, shuffle=True, last_batch="rollover", **THREAD),
    "in place": lambda: DataLoader(dataset(), batch_sampler=InPlace(random.shuffle), num_workers=1),
    "own generator": lambda: DataLoader(dataset(), batch_sampler=OwnGenerator()),
    "lazy": lambda: DataLoader(dataset(), batch_sampler=Lazy(), **THREAD),
    "padded": lambda: array_iter("pad"),
    "roll_over": lambda: array_iter("roll_over"),
    "discard": lambda: array_iter("discard"),
    "time-major": pytest.param(sentences, marks=only_mxnet_1),
    "list": lambda: [[array(NUMBERS[a : a + 5])] for a in range(0, 23, 5)],
    "nested": Nested,
}


def sources(*names):
    return pytest.mark.parametrize("make", [SOURCES[name] for name in names], ids=names)


def seed(number):
    np.random.seed(number)
    random.seed(number)


def samples(batch):
    """A number for each sample, which all the batch's parts must agree on, and padding as None."""
    if isinstance(batch, mx.io.DataBatch):
        data, label = batch.data[0].asnumpy(), batch.label[0].asnumpy()
        if batch.bucket_key:
            assert batch.provide_data[0].shape == data.shape == label.shape
            assert len(data) == batch.bucket_key
            return data[0].tolist()
        assert data.ndim > 1 or (data == -label).all()
        return abs(label[: len(label) - batch.pad]).tolist() + [None] * batch.pad
    if isinstance(batch, Pair):
        numbers, (also, tag) = batch.numbers.asnumpy().tolist(), batch.rest["also"]
        assert numbers == list(map(float, batch.rest["names"])) == also.tolist()
        assert tag == "a tag"
        return numbers
    return (batch[0] if isinstance(batch, list) else batch).asnumpy().tolist()


def joined(store, loader, part):
    whole = list(itertools.chain(*store.allgather_object(samples(part))))
    assert loader.batch_size == len(whole)
    return whole


def model(store):
    net = Side(store).start(mlp())
    return net, Side(store).trainer(net)


def run(store, source, folder=None, load=False, stop=None, resets=True):
    """Three epochs' batches, up to a save after the batch number `stop`."""
    loader, seen = DistributedLoader(source, store), []
    state = (folder, *model(store), loader) if folder else ()
    if load:
        checkpoint.load(*state)
    for _ in range(loader.epoch, 3):
        if resets:
            loader.reset()
        for part in loader:
            seen.append(joined(store, loader, part))
            if len(seen) == stop:
                checkpoint.save(*state)
                return seen
    return seen


@sources(*SOURCES)
def test_the_parts_make_up_one_processs_batches(kv, make):
    """Ranks 0 and 1 have one seed, and go on drawing as one process does."""

    def epochs(source, read):
        seen = []
        for _ in range(3):
            getattr(source, "reset", tuple)()
            seen += [(read(batch), np.random.rand()) for batch in source]
        return seen

    seed(5)
    expected = epochs(make(), samples)
    seed(5 + kv.rank // 2)
    loader = DistributedLoader(make(), kv)
    found = epochs(loader, lambda part: joined(kv, loader, part))
    assert [batch for batch, _ in found] == [batch for batch, _ in expected]
    assert (found == expected) == (kv.rank < 2)
    assert loader.epoch == 3


@pytest.mark.once
@sources("shuffled", "in place", "own generator", "roll_over", "time-major", "nested")
@pytest.mark.splits
def test_a_resume_from_other_seeds_and_on_other_ranks(kv, folder, make):
    seed(kv.rank)
    expected, pair = run(kv, make()), kv.split(kv.rank // 2)
    seed(kv.rank)
    found = run(kv, make(), folder, stop=6)
    seed(10 + kv.rank)
    found += kv.broadcast_object(run(pair, make(), folder, True, 3) if kv.rank < 2 else None)
    assert found + run(kv, make(), folder, True) == expected


@pytest.mark.once
@sources("rolled over", "lazy", "roll_over")
def test_a_used_loader_goes_back_to_any_place_while_the_script_draws(kv, folder, make, monkeypatch):
    monkeypatch.setattr(draw_log, "LONGEST", 4)
    loader, state, saves = DistributedLoader(make(), kv), model(kv), []

    def rest(saving):
        seen = []
        for _ in range(loader.epoch, 2):
            for part in itertools.chain(loader, [None]):
                seen.append((part is None or samples(part), np.random.rand()))
                if saving and len(seen) % 3 == 0:
                    saves.append(len(seen))
                    checkpoint.save(folder / str(len(seen)), *state, loader)
        return seen

    expected = rest(True)
    for number in saves:
        checkpoint.load(folder / str(number), *state, loader)
        assert rest(False) == expected[number:]


@pytest.mark.once
def test_images_that_native_threads_crop(kv, folder):
    def make():
        options = {"shuffle": True, "rand_crop": True, "preprocess_threads": 2, "verbose": False}
        path = str(folder / "images.rec")
        return mx.io.ImageRecordIter(
            path_imgrec=path, data_shape=(3, 4, 4), batch_size=8, **options
        )

    if kv.rank == 0:
        images.write(folder / "images.rec", 21)
    kv.barrier()
    whole, expected = make(), []
    for _ in range(3):
        expected += map(samples, whole)
        whole.reset()
    # What a reset in the middle of a pass does depends on how far MXNet's threads have come.
    found = run(kv, make(), folder / "run", stop=4, resets=False)
    assert found + run(kv, make(), folder / "run", load=True, resets=False) == expected


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, THREAD], ids=str)
@pytest.mark.filterwarnings("ignore:This data set draws")
def test_a_rank_loads_its_own_samples_and_their_noise_resumes(kv, folder, options):
    def jittered(number):
        loaded.append(float(number))
        return np.array([number, np.random.rand() + mx.nd.random.uniform().asscalar()], "float32")

    def make():
        data = SimpleDataset(NUMBERS).transform(jittered)
        return DistributedLoader(DataLoader(data, 6, shuffle=True, **options), kv)

    loaded, seen = [], []
    loader, state = make(), model(kv)
    for part in loader:
        seen.append(part.asnumpy().tolist())
        if len(seen) == 1:
            checkpoint.save(folder, *state, loader)
    if options != {"num_workers": 1}:
        assert loaded == [row[0] for part in seen for row in part]
    checkpoint.load(folder, *state, loader := make())
    assert [part.asnumpy().tolist() for part in loader] == seen[1:]


def test_ranks_with_one_seed_draw_other_noise_in_their_transforms(kv):
    def noise(_):
        return np.array([np.random.rand(), random.random(), mx.nd.random.uniform().asscalar()])

    seed(0)
    loader = DistributedLoader(DataLoader(SimpleDataset(range(6)).transform(noise), 3), kv)
    mx.random.seed(0)
    own = [part.asnumpy() for _ in range(2) for part in loader]
    assert len(np.unique(kv.allgather_object(own))) == 2 * 6 * 3
    assert np.random.rand() == np.random.RandomState(0).rand()


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, THREAD], ids=str)
@pytest.mark.filterwarnings("ignore:This data set draws")
def test_generators_that_a_data_set_holds_repeat_no_number_and_resume(kv, folder, options):
    def make():
        own = np.random.RandomState(0), np.random.default_rng(0), random.Random(0)
        chains = [[lambda: np.array([g.random() for g in own])] * 9] * 9
        data = SimpleDataset(range(12)).transform(lambda _: chains[0][0]())
        return DistributedLoader(DataLoader(data, 6, **options), kv)

    loader, state = make(), model(kv)
    first = [part.asnumpy() for part in loader]
    checkpoint.save(folder, *state, loader)
    second = [part.asnumpy() for part in loader]
    assert len(np.unique(kv.allgather_object(first + second))) == 2 * 12 * 3
    checkpoint.load(folder, *state, loader := make())
    np.testing.assert_array_equal([part.asnumpy() for part in loader], second)


class Shards(mx.io.DataIter):
    """Each reset goes on to the next shard, and a loop begins with one."""

    def __init__(self):
        self.shard, self.at, self.calls = 0, 0, []
        self.provide_data, self.provide_label = [("data", (3, 1))], [("softmax_label", (3,))]

    def reset(self):
        self.calls.append("reset")
        self.shard, self.at = self.shard + 1, 0

    def __iter__(self):
        self.calls.append("iter")
        self.reset()
        return self

    def next(self):
        self.calls.append("next")
        if self.at == 3:
            raise StopIteration
        self.at += 1
        label = array([10 * self.shard + self.at] * 3)
        return mx.io.DataBatch([label.reshape(3, 1)], [label], 0)


class YieldingShards(Shards):
    def __iter__(self):
        super().__iter__()
        return (self.next() for _ in range(3))


@pytest.mark.parametrize("kind", [Shards, YieldingShards])
def test_a_source_with_its_own_iter_gets_one_processs_calls(kv, kind):
    def script(source):
        seen = [next(source), *itertools.islice(source, 2), *source]
        source.reset()
        seen += [next(source), *source]
        source.reset()
        source.reset()
        seen += itertools.islice(iter(source), 1)
        return [samples(batch)[0] for batch in seen]

    assert script(DistributedLoader(ours := kind(), kv)) == script(alone := kind())
    assert kv.rank or ours.calls == alone.calls


def test_a_data_loader_gets_the_scripts_reset(kv):
    class Resampled(DataLoader):
        def __init__(self):
            self.values = np.arange(6, dtype="float32")
            super().__init__(SimpleDataset(range(6)).transform(self.values.__getitem__), 3)

        def reset(self):
            self.values += 10

    loader = DistributedLoader(Resampled(), kv)
    own = [part.asnumpy().tolist() for part in loader]
    loader.reset()
    own += [part.asnumpy().tolist() for part in loader]
    seen = [value for parts in kv.allgather_object(own) for part in parts for value in part]
    assert sorted(seen) == [*range(6), *range(10, 16)]


@pytest.mark.parametrize("resets", [False, True])
def test_a_source_with_its_own_iter_resumes(kv, folder, resets):
    found = run(kv, Shards(), folder, stop=4, resets=resets)
    found += run(kv, Shards(), folder, load=True, resets=resets)
    shards = (2, 4, 6) if resets else (1, 2, 3)
    assert found == [[10 * shard + at] * 3 for shard in shards for at in (1, 2, 3)]


@only_mxnet_1
def test_module_fit_resets_such_a_source_also_after_a_save_between_epochs(kv, folder):
    def fit(load):
        source = Shards()
        loader = DistributedLoader(source, kv)
        dense = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="dense")
        module = mx.mod.Module(mx.sym.MAERegressionOutput(dense, name="softmax"))
        module.bind(loader.provide_data, loader.provide_label)
        module.init_params()
        module.init_optimizer(kv)
        if load:
            checkpoint.load(folder, module, sampler=loader)

        def save(epoch, *_):
            if epoch == 0:
                checkpoint.save(folder, module, sampler=loader)

        module.fit(loader, None, "mae", save, None, kv, begin_epoch=loader.epoch, num_epoch=2)
        return kv.broadcast_object(source.calls)

    assert fit(False) == fit(True) == ["iter", "reset", *["next"] * 4, "reset"] * 2


def test_a_look_at_one_batch_is_no_epoch_and_loses_none(kv, folder):
    loader, state = DistributedLoader(DataLoader(dataset(), 6), kv), model(kv)
    next(iter(loader))
    for _ in zip(range(2), loader):
        assert loader.epoch == 0
    checkpoint.save(folder, *state, loader)
    old = iter(loader)
    next(old)
    checkpoint.load(folder, *state, loader)
    with pytest.raises(RuntimeError, match="Make the iterator after the load"):
        next(old)
    next(iter(loader))
    assert [joined(kv, loader, part)[0] for part in loader] == [13, 19]
    for _ in zip(range(len(loader)), loader):
        assert loader.epoch == 1
    assert loader.epoch == 2


def regression(length):
    features = np.random.default_rng(0).normal(size=(length, 5)).astype("float32")
    return features, features[:, :1] * 2


def test_training_on_batches_with_fewer_samples_than_ranks(kv):
    def scenario(side):
        net, loader = side.start(mlp()), DataLoader(ArrayDataset(*regression(8)), 7)
        trainer = side.trainer(net, "sgd")
        loader = loader if side.alone else DistributedLoader(loader, kv)
        for x, y in itertools.chain(loader, loader):
            if len(x):
                with autograd.record():
                    loss = (net(x) - y) ** 2
                loss.backward()
            else:
                with pytest.raises(ValueError, match=r"leaves none for this rank.*if len\(x\)"):
                    net(x)
            trainer.step(len(x) if side.alone else loader.batch_size)
        return weights(net)

    compare(kv, scenario)


def tiny_batches(side, ahead):
    """Pairs of a part and its batch's size. Some have fewer samples than ranks."""
    edges = np.cumsum([0, 1, 6, 6, 2, 1, 6, 2])
    order = [list(range(start, stop)) for start, stop in zip(edges, edges[1:])]
    loader = DataLoader(ArrayDataset(*regression(edges[-1])), batch_sampler=order)
    loader = loader if side.alone else DistributedLoader(loader, side.kv)
    pairs, waiting = zip((x for x, _ in loader), map(len, order)), collections.deque()
    for pair in pairs:
        waiting.append(pair)
        if len(waiting) > ahead:
            yield waiting.popleft()
    yield from waiting


@pytest.mark.ranks(3)
@pytest.mark.by_horovod
@pytest.mark.parametrize(("ahead", "shards"), [(0, False), (1, False), (0, True)])
def test_a_gans_critic_gets_nothing_stale_from_a_rank_without_a_sample(kv, ahead, shards):
    def scenario(side):
        width = regression(1)[0].shape[1]
        nets = sequence(*(gluon.nn.Dense(width, "tanh", in_units=width) for _ in range(2)))
        generator, critic = side.start(nets)
        if shards and not side.alone:
            shard_parameters(critic, kv)
        trainers = side.trainer(critic, "sgd"), side.trainer(generator, "sgd")
        for x, size in tiny_batches(side, ahead):
            for trainer in trainers:
                if len(x):
                    with autograd.record():
                        fake = generator(x)
                        loss = critic(fake.detach() - x if trainer is trainers[0] else fake) ** 2
                    loss.backward()
                trainer.step(size)
        return weights(generator)

    compare(kv, scenario)


@pytest.mark.ranks(3)
@pytest.mark.by_horovod
def test_a_gan_that_cuts_its_own_tiny_batches_and_zeroes_its_gradients(kv, monkeypatch):
    monkeypatch.setattr(short_batches, "_records", {})

    def scenario(side):
        nets = side.start(sequence(*(gluon.nn.Dense(5, "tanh", in_units=5) for _ in range(2))))
        trainers = [side.trainer(net, "sgd") for net in nets]
        for batch in np.split(regression(9)[0], [6, 7]):
            x = batch if side.alone else batch[kv.rank :: kv.num_workers]
            for net, trainer in zip(nets, trainers):
                (net if MXNET_2 else net.collect_params()).zero_grad()
                if len(x):
                    with autograd.record():
                        loss = nets(array(x)) ** 2
                    loss.backward()
                trainer.step(len(batch))
        return weights(nets)

    compare(kv, scenario)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("way", ["a GAN", "a GAN far ahead", "drops batches"])
def test_a_sharded_table_gets_no_stale_rows_from_a_rank_without_a_sample(kv, way):
    def scenario(side):
        table = side.start(
            SparseEmbedding(4, 5) if side.alone else ShardedEmbedding(4, 5, kvstore=kv)
        )
        generator = side.start(gluon.nn.Dense(5, "tanh", in_units=5))
        trainers = [side.trainer(net, "sgd") for net in (table, generator)]
        batches = tiny_batches(side, 0)
        if way == "a GAN far ahead" and not side.alone:
            batches = list(batches)
            list(DistributedLoader([array(NUMBERS)] * 9, kv))
        for step, (x, size) in enumerate(batches):
            for trainer in trainers[: 1 if way == "drops batches" else 2]:
                if len(x):
                    with autograd.record():
                        made = x if trainer is trainers[0] else generator(x)
                        loss = (table((x[:, 0] > 0).astype("float32")) - made) ** 2
                    loss.backward()
                if way != "drops batches" or step % 3 != 2:
                    trainer.step(size)
        return {"rows": table(array([0, 1])).asnumpy(), **weights(generator)}

    compare(kv, scenario)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("way", ["accumulates by hand", "drops batches, and resumes"])
def test_what_a_rank_without_a_sample_holds_of_earlier_batches(kv, folder, way):
    def scenario(side):
        net = side.start(gluon.nn.Dense(1, in_units=5, use_bias=False))
        trainer, total = side.trainer(net, "sgd"), 0
        for step, (x, size) in enumerate(tiny_batches(side, 0)):
            if len(x):
                with autograd.record():
                    loss = net(x) ** 2
                loss.backward()
                total = total + net.weight.grad()
            if step in (3, 6):
                if way == "accumulates by hand":
                    net.weight.grad()[:], total = total, 0
                elif not side.alone:
                    checkpoint.save(folder, net, trainer)
                    checkpoint.load(folder, net, trainer)
                trainer.step(size)
        return weights(net)

    compare(kv, scenario)


@pytest.mark.ranks(3)
def test_a_thread_may_take_tiny_batches_if_no_gradient_outlasts_a_step(kv, monkeypatch):
    monkeypatch.setattr(short_batches, "idle_without_mark", set())

    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd")
        # Each thread has its own NumPy mode.
        with ThreadPoolExecutor(1, initializer=mx.npx.set_np if MXNET_2 else None) as thread:
            batches = thread.submit(list, tiny_batches(side, 0)).result()
        for x, size in batches:
            if len(x):
                with autograd.record():
                    loss = net(x) ** 2
                loss.backward()
            trainer.step(size)
        return weights(net)

    compare(kv, scenario)
    assert bool(short_batches.idle_without_mark) == (kv.rank > 0)


@pytest.mark.ranks(3)
def test_a_rank_without_a_sample_learns_the_loss_scale(kv):
    def scenario(side):
        net = side.start(mlp())
        scale_losses(trainer := side.trainer(net, "sgd"))
        for step, (x, size) in enumerate(tiny_batches(side, 0)):
            if len(x):
                factor = np.inf if step == 2 else 1e-3
                with autograd.record(), amp.scale_loss(net(x) ** 2 * factor, trainer) as loss:
                    autograd.backward(loss)
            trainer.step(size * 1e-3)
        return weights(net)

    compare(kv, scenario)


@pytest.mark.ranks(3)
def test_sync_batch_norm_raises_at_once_if_a_rank_skips_its_empty_part(kv):
    side, data = Side(kv), DataLoader(ArrayDataset(*regression(8)), 6)
    net = side.start(SyncBatchNorm(kvstore=kv))
    trainer = side.trainer(net, "sgd")
    with pytest.raises(RuntimeError, match="SyncBatchNorm on a batch with fewer samples"):
        for x, _ in (loader := DistributedLoader(data, kv)):
            if len(x):
                with autograd.record():
                    loss = net(x) ** 2
                loss.backward()
            trainer.step(loader.batch_size)
    assert kv.stats()["steps"] == 1


def test_a_mean_over_batches_when_some_ranks_have_no_part_of_one(kv):
    def error_of(batches):
        error = metric.MSE()
        for batch in filter(len, batches):
            error.update([batch], [batch * 2])
        return error

    whole = [array(part) for part in np.split(NUMBERS, [7, 8, 14, 16])]
    found = reduce_metric(error_of(DistributedLoader(whole, kv)), kv)[1]
    assert found == pytest.approx(error_of(whole).get()[1])


def test_an_epoch_that_is_drawn_at_once_is_saved_only_when_it_is_over(kv, folder):
    loader, state = DistributedLoader(DataLoader(np.ones(24, "float32"), 12), kv), model(kv)
    list(loader)
    Side(kv).train(*state, 1)
    with pytest.raises(RuntimeError, match="whole epoch at once"):
        checkpoint.save(folder, *state, loader)
    Side(kv).train(*state, 1)
    checkpoint.save(folder, *state, loader)


@pytest.mark.first_cpu
def test_the_estimator(kv):
    def scenario(side):
        net, loader = side.start(mlp()), DataLoader(ArrayDataset(*regression(16)), 7)
        fitter = estimator.Estimator(net, gluon.loss.L2Loss(), [], trainer=side.trainer(net, "sgd"))
        loader = loader if side.alone else DistributedLoader(loader, kv)
        fitter.fit(loader, loader, epochs=2)
        figures = [one.get()[1] for one in (*fitter.train_metrics, *fitter.val_metrics)]
        return {**weights(net), "losses": np.array(figures)}

    compare(kv, scenario)


class Uneven(mx.io.NDArrayIter):
    """Its second batch has one sample."""

    def next(self):
        batch = super().next()
        if self.cursor == self.batch_size:
            batch.data, batch.label = [batch.data[0][:1]], [batch.label[0][:1]]
        return batch


@only_mxnet_1
@pytest.mark.parametrize("kind", [mx.io.NDArrayIter, Uneven])
def test_module_fit_and_a_save_from_its_callback(kv, folder, kind):
    def fit(store, load=False):
        seed(3)
        features, targets = regression(23)
        train, held_out = (
            kind(features, targets[:, 0] > 0, 7, shuffle) for shuffle in (True, False)
        )
        if store:
            train, held_out = DistributedLoader(train, kv), DistributedLoader(held_out, kv)
        dense = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="dense")
        module, figures = mx.mod.Module(mx.sym.SoftmaxOutput(dense, name="softmax")), []
        module.bind(train.provide_data, train.provide_label)
        module.init_params(mx.init.One())
        module.init_optimizer(store, "sgd", {"learning_rate": 0.5})
        if load:
            checkpoint.load(folder, module, sampler=train)

        def save(progress):
            if store and not load and kind is not Uneven and progress[:2] == (1, 1):
                checkpoint.save(folder, module, sampler=train)

        module.fit(
            *(train, held_out, "ce", None, save, store),
            eval_end_callback=lambda progress: figures.append(progress.eval_metric.get()[1]),
            begin_epoch=train.epoch if store else 0,
            num_epoch=3,
        )
        found = {name: value.asnumpy() for name, value in module.get_params()[0].items()}
        return {**found, "loss": np.array(figures[-1])}

    expected = fit(None)
    assert_close(fit(kv), expected)
    if kind is not Uneven:
        assert_close(fit(kv, load=True), expected)


@pytest.mark.ranks(4)
@pytest.mark.splits
def test_ranks_that_compute_one_batch_get_the_same_part(kv):
    mesh = Mesh(tensor=2)
    for name in ("shuffled", "padded"):
        seed(kv.rank)
        own = [samples(part) for part in DistributedLoader(SOURCES[name](), mesh.data)]
        assert mesh.tensor.allgather_object(own) == [own, own]
        everyones = itertools.chain(*itertools.chain(*mesh.data.allgather_object(own)))
        assert sorted(filter(None, everyones)) == NUMBERS.tolist()


def test_what_cannot_be_divided_is_refused(kv):
    with pytest.raises(TypeError, match=r"generator gives its batches only once.*__iter__"):
        DistributedLoader((batch for batch in [NUMBERS]), kv)
    with pytest.raises(ValueError, match="one rank's share already"):
        DistributedLoader(DataLoader(NUMBERS, 2, sampler=DistributedSampler(23, kv)), kv)
    with pytest.raises(ValueError, match=r"lengths \[4, 23\]"):
        list(DistributedLoader([(NUMBERS, NUMBERS[:4])], kv))
    with pytest.raises(ValueError, match="data set's length is 23 on rank 0"):
        list(DistributedLoader(DataLoader(NUMBERS[kv.rank :], 2), kv))
    with pytest.raises(ValueError, match=r"prefetch.* is 0 on rank 0"):
        list(DistributedLoader(DataLoader(dataset(), 2, prefetch=kv.rank, **THREAD), kv))
    with pytest.raises(ValueError, match="batch of 2 on 3 ranks"):
        _ = DistributedLoader(mx.io.NDArrayIter(NUMBERS, None, 2), kv).provide_data


RAGGED, GRID = [[0], [1, 1], [2, 2, 2], [3, 3, 3, 3]], [[n] * 6 for n in range(4)]
FOUR, ROWS = np.arange(4), np.ones((4, 3))


def with_ids(ids):
    batch = mx.io.DataBatch([ROWS], [FOUR])
    batch.ids = ids
    return batch


def test_python_values_stay_with_their_samples():
    def last_two(batch):
        assert parts.size_of(batch, None) == 4
        return parts.part_of(batch, None, 4, (2, 4))

    for field in (RAGGED, tuple(RAGGED), GRID, [{"id": n} for n in range(4)], [[]] * 4):
        assert last_two((FOUR, field))[1] == field[2:]
        assert last_two({"field": field, "names": list("abcd")})["field"] == field[2:]
    assert last_two({"tokens": RAGGED}) == {"tokens": RAGGED[2:]}
    assert last_two((FOUR, [list("abcd"), RAGGED]))[1] == [["c", "d"], RAGGED[2:]]
    assert last_two((FOUR, Pair(1, 2)))[1] == Pair(1, 2)
    assert last_two(with_ids(list("abcd"))).ids == ["c", "d"]
    assert parts.emptied((FOUR[:1], [[5, 6]], [{"id": 0}]))[1:] == ([], [])


def test_a_batch_is_refused_unless_it_has_one_reading():
    refused = {
        "either its samples or its fields": [
            {"tokens": GRID},
            (FOUR, [[0] * 4] * 4),
            (FOUR, [ROWS] * 4),
        ],
        "does not match": [(FOUR, [0] * 12), ([ROWS] * 2, [0, 1]), with_ids([0] * 12)],
        "not been stacked": [[(ROWS, 0), (ROWS, 1)], [{"x": ROWS, "id": 0}] * 2],
        r"lengths \[4, 12\]": [mx.io.DataBatch([ROWS], [np.arange(12)])],
    }
    for cause, batches in refused.items():
        for batch in batches:
            with pytest.raises(ValueError, match=f"{cause}.*one array"):
                parts.size_of(batch, None)


def test_a_source_that_gives_other_batches_is_not_resumed(kv, folder):
    run(kv, DataLoader(dataset(), 4), folder, stop=2)
    with pytest.raises(ValueError, match="not those that the checkpoint's run had"):
        run(kv, DataLoader(dataset(), 5), folder, load=True)
    with pytest.raises(ValueError, match="with a DistributedLoader, and not a DistributedSampler"):
        checkpoint.load(folder, *model(kv), DistributedSampler(23, kv))
    checkpoint.load(folder, *model(kv), loader := DistributedLoader(DataLoader(dataset(), 5), kv))
    loader.set_epoch(loader.epoch + 1)
    assert (len(list(loader)), loader.epoch) == (5, 2)


@pytest.mark.skipif(not MXNET_2, reason="MXNet 1.9 has no native DataLoader")
def test_the_native_loader_of_mxnet_2_is_resumed(kv, folder):
    def make():
        return DataLoader(ArrayDataset(NUMBERS), 6, True, num_workers=1, try_nopython=True)

    found = run(kv, make(), folder, stop=2) + run(kv, make(), folder, load=True)
    assert sorted(itertools.chain(*found[:4])) == NUMBERS.tolist()
