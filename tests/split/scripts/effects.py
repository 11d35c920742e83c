"""Acts on the world in many ways, and prints what it then sees. Its argument is a server's URL."""

import atexit
import csv
import ctypes
import glob
import gzip
import json
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import random
import secrets
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import urllib.error
import urllib.request
import uuid
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import lmdb
import mxnet as mx
import numpy as np
import requests
from mxnet import gluon
from PIL import Image
from tqdm import tqdm

from kvstore_hvd import job

WORLD = job.running.world if job.running else None
RANK = WORLD.rank if WORLD else 0
URL = sys.argv[1]


def alike(*values):
    """Only rank 0 is heard, so the others have to agree with it."""
    if WORLD:
        seen = WORLD.gather_objects(repr(values), "the test's ")
        assert len(set(seen)) == 1, seen


def show(*values):
    alike(*values)
    print(*values)


def lag(rank):
    time.sleep(0.05 * (rank == RANK))


def failure(function, *arguments):
    try:
        function(*arguments)
    except (OSError, mx.MXNetError, subprocess.SubprocessError) as error:
        return type(error).__name__, getattr(error, "errno", None), getattr(error, "code", None)


def folders():
    for slow in (0, 1):
        lag(slow)
        show(os.path.exists(f"out{slow}"), sorted(os.listdir()))
        os.makedirs(f"out{slow}/deep")
        Path(f"out{slow}/deep/a.txt").write_text("a")
        lag(slow)
        show(Path(f"out{slow}/deep/a.txt").read_text(), sorted(glob.glob("out*/*/*")))
        shutil.copytree(f"out{slow}", "copy")
        Path("copy/deep/a.txt").rename(f"moved{slow}.txt")
        shutil.rmtree("copy")
    shutil.copy2("moved0.txt", "copied.txt")
    os.symlink("copied.txt", "link")
    Path("touched").touch(exist_ok=False)
    Path("moved1.txt").unlink()
    show(failure(os.mkdir, "out0"), failure(os.remove, "none"), failure(open, "no/file", "w"))
    show(failure(open, "touched", "x"), failure(mx.nd.save, "no/file", mx.nd.ones(1)))
    show(pickle.loads(pickle.dumps(os.remove)) is os.remove)


def open_files():
    for turn in range(3):
        with open("appended.txt", "a") as file:
            show(file.tell(), file.write(f"{turn}\n"), file.name, file.mode)
    with open("growing.txt", "w") as writer, open("growing.txt") as reader:
        for slow in (0, 1):
            lag(slow)
            print("line", slow, file=writer, flush=True)
            lag(slow)
            show(reader.read(), os.path.getsize("growing.txt"))
    with open("appended.txt", "r+") as file:
        show(file.readline(), file.seek(0), file.write("x"), file.seek(0), file.read())
    fd = os.open("raw", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.write(fd, b"raw")
    os.close(fd)
    open("dropped.txt", "w").write("dropped")  # noqa: SIM115
    show(Path("raw").read_bytes(), Path("dropped.txt").read_text())
    with open("times.log", "w", buffering=1) as file:
        for _ in range(1 + RANK):
            file.write("as many lines as the clock says\n")


def formats():
    with gzip.open("a.gz", "wt") as file:
        json.dump([1], file)
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerow([1, 2])
    for name, mode in (("a.csv", "w"), ("raw", "a")):
        with zipfile.ZipFile("a.zip", mode) as archive:
            archive.write(name)
        with tarfile.open("a.tar", mode) as archive:
            archive.add(name)
    shutil.unpack_archive("a.zip", "unzipped")
    with tarfile.open("a.tar") as archive, gzip.open("a.gz") as file:
        archive.extractall("untarred")
        show(json.load(file), sorted(glob.glob("un*/*")))
    with tempfile.TemporaryFile() as file:
        file.write(Path("a.tar").read_bytes())
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                archive.extract(member, "one by one")
    values = np.arange(4.0)
    lag(0)
    np.save("a.npy", values)
    np.savez("a.npz", values=values)
    np.savetxt("numbers.txt", values + RANK)
    values.tofile("a.bin")
    show(np.load("a.npy"), np.load("a.npz")["values"], np.loadtxt("numbers.txt"))
    mapped = np.memmap("a.bin", "float64")
    lag(1)
    mapped += 1
    show(mapped, np.fromfile("a.bin"))
    os.close((made := tempfile.mkstemp())[0])
    os.remove(made[1])
    if WORLD:  # A closed file needs no more care, unless it is mapped.
        is_changing = sys.modules["kvstore_hvd.split.effects.paths"].is_changing
        assert [is_changing(os.path.abspath(name)) for name in (made[1], "a.bin")] == [False, True]
    Image.new("L", (2, 2), 7).save("a.png")
    show(np.asarray(Image.open("a.png")).sum())
    for _ in range(2):
        with sqlite3.connect("a.db") as database:
            database.execute("create table if not exists steps (n)")
            database.execute("insert into steps values (1)")
            show(database.execute("select count(*) from steps").fetchall())
    database = sqlite3.connect("file:a.db?mode=rw", uri=True)
    for _ in range(2):
        with database:
            database.execute("insert into steps values (2)")
        shutil.copy("a.db", "backup.db")
    database.close()
    os.replace("backup.db", "a.db")
    for uri in ("a.db", "file:a.db?mode=ro"):
        show(sqlite3.connect(uri, uri=True).execute("select sum(n) from steps").fetchall())


def add_row(name, mode):
    with h5py.File(name, mode) as file:
        file[f"row {len(file)}"] = [len(file)]
        return list(file)


def hdf5_files():
    for slow, mode in ((0, "w"), (1, "a"), (0, "r+")):
        lag(slow)
        show(add_row("a.h5", mode))
        with h5py.File("a.h5") as file:
            show([row[0] for row in file.values()])
    show(failure(h5py.File, "a.h5", "x"), failure(h5py.File, "no/file.h5", "w"))
    shutil.copy("a.h5", "b.h5")
    with h5py.File("b.h5", "a") as file, h5py.File(name=Path("b.h5"), mode="a") as again:
        file["rank"] = RANK
        show(list(again), os.path.exists(file.filename))
    with h5py.File("b.h5") as file:
        show(file["rank"][()])
    os.system("cp a.h5 b.h5")
    show(add_row("b.h5", "a"))
    draft = f"draft-{os.getpid()}.h5"
    add_row(draft, "x")
    os.replace(draft, "c.h5")
    with ThreadPoolExecutor(1) as pool:
        show([pool.submit(add_row, "d.h5", mode).result() for mode in "wa"], add_row("d.h5", "a"))
        if WORLD:
            assert "main thread" in str(pool.submit(add_row, "c.h5", "a").exception())


def lmdb_files():
    for name, options in (("a.lmdb", {"writemap": True}), ("b.lmdb", {"subdir": False})):
        for slow in (0, 1, 0):
            lag(slow)
            with lmdb.open(name, 1 << 24, **options) as base, base.begin(write=True) as change:
                show(change.put(b"%d" % base.stat()["entries"], b"%d" % RANK, overwrite=False))
            with lmdb.Environment(path=name, readonly=True, **options) as base:
                show(list(base.begin().cursor()), isinstance(base, lmdb.Environment))
    shutil.rmtree("a.lmdb")
    with lmdb.open("a.lmdb") as base:
        show(base.stat()["entries"], sorted(os.listdir("a.lmdb")))
    os.remove("a.lmdb/lock.mdb")  # These two hold a process's id.
    os.remove("b.lmdb-lock")


def mxnet_files():
    for turn in range(2):
        lag(turn)
        mx.nd.save("a.params", {"a": mx.nd.ones(2) * (turn + RANK)})
        lag(turn)
        show(mx.nd.load("a.params")["a"].asnumpy())
    lag(1)
    mx.sym.var(f"data{RANK}").save("a.json")
    show(mx.sym.load("a.json").name)
    records = mx.recordio.MXIndexedRecordIO("a.idx", "a.rec", "w")
    for number in range(3):
        lag(0)
        records.write_idx(number, b"record %d" % (number + RANK))
    records.close()
    show(records.idx, mx.recordio.MXIndexedRecordIO("a.idx", "a.rec", "r").read_idx(2))
    mx.profiler.set_config(filename="profile.json")
    mx.profiler.set_state("run")
    mx.profiler.set_state("stop")
    mx.profiler.dump()


def models():
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(2, in_units=2), gluon.nn.BatchNorm(in_channels=2))
    net.initialize(mx.init.One())
    net.hybridize()
    batch = (mx.np if mx.npx.is_np_array() else mx.nd).ones((6, 2))
    net(batch)
    lag(0)
    net.save_parameters("net.params")
    net.load_parameters("net.params")
    lag(0)
    net.export("net")
    again = gluon.SymbolBlock.imports("net-symbol.json", "data", "net-0000.params")
    show(again(batch).asnumpy().round(3).tolist())
    for store in ("device", "horovod"):
        trainer = gluon.Trainer(net.collect_params(), "adam", kvstore=store)
        lag(0)
        trainer.save_states("states")
        trainer.load_states("states")
        os.remove("states")


def changing_names():
    folder = f"run-{os.getpid()}-{time.time()}"
    os.mkdir(folder)
    Path(folder, "rows.csv").write_text("1,2\n")
    mx.nd.save(f"{folder}/a.params", [mx.nd.ones(1)])
    show(sorted(os.listdir(folder)), mx.nd.load(f"{folder}/a.params")[0].asnumpy())
    rows = mx.io.CSVIter(data_csv=f"{folder}/rows.csv", data_shape=(2,), batch_size=1)
    show(next(rows).data[0].asnumpy())
    with open(f"{folder}/log", "w", buffering=1) as log:
        print("open", file=log)
        show(Path(glob.glob("run-*/log")[0]).read_text())
        os.rename(folder, "run")
        lag(0)
        print("moved", file=log)
        show(Path("run/log").read_text())
    with tempfile.NamedTemporaryFile() as file:
        mx.nd.save(file.name, [mx.nd.ones(1)])
        show(len(file.read()), len(mx.nd.load(file.name)))
    with tempfile.TemporaryDirectory(dir=".") as temporary, tempfile.TemporaryFile() as nameless:
        Path(temporary, "a").write_text("temporary")
        nameless.write(b"nameless")
        nameless.seek(0)
        show(Path(temporary, "a").read_text(), nameless.read())
    alike(file.name, temporary, tempfile.mktemp())
    show(os.path.exists(file.name))


def save_aside(name):
    lag(0)
    os.mkdir(name)
    with open(f"{name}/draft", "a") as file:
        file.write(name)
    os.replace(f"{name}/draft", f"{name}/whole")
    assert Path(name, "whole").read_text() == name


class Samples(gluon.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.load("a.npy")[index : index + 1].astype("float32")


def out_of_step():
    for kind in (threading.Thread, multiprocessing.get_context("fork").Process):
        worker = kind(target=save_aside, args=[kind.__name__])
        worker.start()
        worker.join()
        show(Path(kind.__name__, "whole").read_text(), os.listdir(kind.__name__))
    show([batch.asnumpy().sum() for batch in gluon.data.DataLoader(Samples(), 2, num_workers=1)])


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def append(name, slow):
    lag(slow)
    with open(name, "a") as file:
        file.write("1 ")
    return Path(name).read_text()


class Totals(gluon.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, _):
        return np.float32(sum(map(int, Path("data/numbers").read_text().split())))


def outdated_copies():
    def replace_folder():
        os.mkdir("new data")
        Path("new data/numbers").write_text("20 ")
        shutil.rmtree("data")
        os.rename("new data", "data")

    os.mkdir("data")
    for slow, change in enumerate(
        (
            lambda: Path("data/numbers").write_text("10 "),
            replace_folder,
            lambda: os.system("echo 30 > data/numbers"),
            lambda: subprocess.run("echo 40 > data/numbers", shell=True),
        )
    ):
        change()
        show([batch.asnumpy() for batch in gluon.data.DataLoader(Totals(), 6)])
        show(in_thread(append, "data/numbers", slow % 2))


def fill_cache(name, is_cached):
    lag(1)
    if not is_cached(name):
        np.save(name, [1])


class LazySamples(gluon.data.Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = np.random.RandomState(index).rand(1)
        return self.cache[index]


def caches():
    for name, is_cached in (("1.npy", os.path.exists), ("2.npy", lambda n: n in os.listdir())):
        in_thread(fill_cache, name, is_cached)
        show(np.load(name))
    samples = LazySamples()
    show([batch.asnumpy() for batch in gluon.data.DataLoader(samples.transform(abs), 3)])
    show(samples[3], samples[5])


def file_left_open_after_an_error():
    def write_line():
        try:  # noqa: SIM105
            os.mkdir("data")
        except OSError:
            pass
        file = open("data/log", "a")  # noqa: SIM115
        file.write("a line\n")

    write_line()
    show(Path("data/log").read_text())


def programs():
    show(os.system("echo once >> command.txt; echo from a shell; exit 2"))
    show(subprocess.check_output(["cat", "command.txt"], text=True))
    show(subprocess.run(["cat"], input=b"in", capture_output=True))
    show(failure(subprocess.check_call, "false"), failure(subprocess.call, "no-such-program"))
    with subprocess.Popen(["seq", "3"], stdout=subprocess.PIPE) as first:
        second = subprocess.Popen(["tac"], stdin=first.stdout, stdout=subprocess.PIPE, text=True)
        show(list(second.stdout), second.wait())
    sleeper = subprocess.Popen(["sleep", "60"])
    sleeper.terminate()
    show(sleeper.wait(), os.popen("echo piped").read())


def downloads():
    mx.test_utils.download(f"{URL}/by-mxnet")
    gluon.utils.download(f"{URL}/by-gluon")
    urllib.request.urlretrieve(f"{URL}/by-urllib", "by-urllib")
    show([Path(name).read_text()[:12] for name in sorted(glob.glob("by-*"))])
    show(requests.get(f"{URL}/packed").text[:12], len(requests.get(f"{URL}/long").content))
    show(failure(urllib.request.urlopen, f"{URL}/missing"))


def random_numbers():
    alike(random.random(), np.random.rand(), mx.nd.random.uniform().asnumpy())
    alike(np.random.default_rng().random(), np.random.RandomState().rand())
    alike(random.Random().random(), uuid.uuid4(), secrets.token_hex())
    alike(list({f"word {number}" for number in range(20)}))
    for seed in (None, os.getpid()):
        random.seed(seed)
        np.random.seed(seed)
        mx.random.seed(os.getpid())
        alike(random.random(), np.random.rand(), mx.nd.random.uniform().asnumpy())
        alike(np.random.default_rng(seed).random(), np.random.RandomState(seed=seed).rand())
        alike(np.random.Generator(np.random.PCG64(seed)).random(), np.random.SeedSequence(seed))
    show(np.random.RandomState(1).rand(), random.Random(1).random(), uuid.uuid4() == uuid.uuid4())
    show(pickle.loads(pickle.dumps(np.random.RandomState)) is np.random.RandomState)
    show(isinstance(pickle.loads(pickle.dumps(np.random.RandomState())), np.random.RandomState))


def signals():
    """The ranks get each signal at different steps."""
    net, steps = gluon.nn.Dense(1, in_units=1), []
    net.initialize()

    def train_until(number):
        for step in range(8):
            if step == 2 - RANK:
                os.kill(os.getpid(), number)
            net((mx.np if mx.npx.is_np_array() else mx.nd).ones((6, 1)))
            steps.append(step)

    def save(*_):
        with open("last words", "a") as file:
            print(len(steps), file=file)
        show("handled after", len(steps))

    show(signal.signal(signal.SIGTERM, save), signal.getsignal(signal.SIGTERM) is save)
    train_until(signal.SIGTERM)
    try:
        train_until(signal.SIGINT)
    except KeyboardInterrupt:
        show("interrupted after", len(steps))


def streams():
    show(input("A name? "), sys.stdin.read())
    for _ in tqdm(range(3), bar_format="{n} of {total}", mininterval=0, miniters=1):
        lag(1)
    warnings.warn("a warning", stacklevel=1)
    sys.stdout.flush()
    ctypes.CDLL(None).write(1, b"from C\n", 7)
    rotating = logging.handlers.RotatingFileHandler("rotating.log", maxBytes=20, backupCount=1)
    handlers = logging.FileHandler("train.log"), rotating, logging.StreamHandler()
    logging.basicConfig(handlers=handlers, force=True)
    logging.warning("logged" * (1 + RANK))
    logging.warning("again")
    show(Path("train.log").read_text(), Path("rotating.log").read_text())


sys.stdout.reconfigure(line_buffering=True)
for part in (
    *(folders, open_files, formats, mxnet_files, models, changing_names, out_of_step),
    *(outdated_copies, caches, file_left_open_after_an_error),
    *(hdf5_files, lmdb_files, programs, downloads, random_numbers, signals, streams),
):
    part()
never_closed = open("never closed.txt", "a")  # noqa: SIM115
atexit.register(never_closed.write, "at exit")
atexit.register(os.mkdir, "made at exit")
print("no end of line", end="")
sys.exit(3)
