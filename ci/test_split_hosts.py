"""--split on hosts that share no folder."""

import pytest
from harness.launch import run

pytestmark = pytest.mark.once
SCRIPT = """
import os, pathlib
import mxnet as mx
from kvstore_hvd import job
for epoch in range(2):
    if not os.path.exists("out"):
        os.mkdir("out")
    pathlib.Path("out/log").write_text(f"epoch {epoch}")
    mx.nd.save("out/draft", [mx.nd.ones(2) * epoch])
    os.replace("out/draft", "out/best")
    seen = pathlib.Path("out/log").read_text(), mx.nd.load("out/best")[0].asnumpy().tolist()
    print(job.running.world.gather_objects(seen), os.path.getsize("out/log"), flush=True)
os.listdir("out")
"""


def test_a_file_is_read_back_and_a_listing_is_refused(hosts, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "work").mkdir()
    in_own_folder = 'mount -t tmpfs none "$0" && cd "$0" && exec "$@"'
    rank = "unshare", "--mount", "sh", "-c", in_own_folder, tmp_path / "work"
    command = *hosts.mpirun(1), *rank, "kvstore-hvd", "run", "--split", tmp_path / "train.py"
    job = run(*command, env={"OMPI_MCA_btl_tcp_if_include": "eth0", "PYTHONHASHSEED": "0"})
    assert job.status == 1
    for epoch in range(2):
        assert f"{[(f'epoch {epoch}', [float(epoch)] * 2)] * 2} 7" in job.output, job.output
    assert job.output.count("work/out, which is not the same for rank 1 on ") == 1, job.output
