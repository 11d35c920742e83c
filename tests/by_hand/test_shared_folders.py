"""Saves into a folder of which each rank has its own client, as on NFS or FUSE.

The clients remember names that were missing, and do not see each other's locks. This needs root and
Debian's bindfs, and mounts only in a namespace of its own.
"""

import os
import subprocess
import sys

import pytest
from harness.launch import JOB_PATH, launcher, run


@pytest.mark.by_hand
def test_each_rank_has_its_own_client(tmp_path):
    command = "unshare", "--mount", sys.executable, __file__, "mount", tmp_path
    run(*command, env={"PYTHONPATH": JOB_PATH}).check()


def mount(root):
    server, *clients = (os.path.join(root, name) for name in ("server", "0", "1"))
    os.mkdir(server)
    try:
        for client in clients:
            os.mkdir(client)
            options = "attr_timeout=60,entry_timeout=60,negative_timeout=60"
            subprocess.run(["bindfs", "-o", options, server, client], check=True)
        subprocess.run([*launcher(2, "mpirun"), sys.executable, __file__, "rank", root], check=True)
    finally:
        subprocess.run(["umount", "--lazy", *clients], check=True)


def rank(root):
    from kit import Side, assert_close, mlp, weights

    from kvstore_hvd import checkpoint, create
    from kvstore_hvd.data_parallel import states_parts

    kv = create()
    os.chdir(os.path.join(root, str(kv.rank)))
    side = Side(kv, sharded=True)
    net = side.start(mlp())
    trainer = side.trainer(net)
    assert not checkpoint.exists("runs/first")
    for step in range(4):
        saved = side.train(net, trainer, [step])
        checkpoint.save("runs/first", net, trainer, extra="x" * step, keep=2, background=step % 2)
        assert checkpoint.exists("runs/first")
        side.train(net, trainer, 1)
        assert checkpoint.load("runs/first", net, trainer) == "x" * step
        assert_close(weights(net), saved, 0)
    assert len(os.listdir("runs/first")) == 3

    for step in range(20):  # as two jobs that save at once, and as two slices of one model
        checkpoint.save("alone", net, keep=2)
        states_parts.save("states", f"slice {kv.rank} of 2", states_parts.Part(step, step, b"x"))
        kv.barrier()
        with open(os.path.join(root, "server", "states"), "rb") as file:
            parts, unfinished = states_parts.unpack(file.read())
        assert ([part.step for part in parts.values()], unfinished) == ([step, step], {})
        checkpoint.load("alone", net)
        kv.barrier()


if __name__ == "__main__":
    {"mount": mount, "rank": rank}[sys.argv[1]](sys.argv[2])
