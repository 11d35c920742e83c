"""Under --split, a script leaves the output and the files of one process."""

import collections
import gzip
import http.server
import re
import tempfile
import threading
from pathlib import Path

import pytest

from split import runs

SCRIPT = Path(__file__).with_name("scripts") / "effects.py"
CLOCK = r"\[\d\d:\d\d:\d\d\]"  # in a line of MXNet 2's
# These hold the time at which they were made.
DATED = {"a.gz", "a.npz", "a.tar", "a.zip", "profile.json"}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests[self.path] += 1
        body = self.path.encode() * (300_000 if self.path == "/long" else 10)
        self.send_response(404 if self.path == "/missing" else 200)
        if self.path == "/packed":
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = collections.Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def temporary():
    """A DataLoader's workers put sockets there, for which tmp_path may be too long."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_a_script_leaves_what_one_process_does(tmp_path, temporary, server):
    variables = {"no_proxy": "127.0.0.1", "TMPDIR": str(temporary), "PYTHONHASHSEED": ""}
    # Python shows these only for a call from the script itself, and ours may lie between.
    variables["PYTHONWARNINGS"] = "ignore::DeprecationWarning"
    url = f"http://127.0.0.1:{server.server_port}"
    options = {"stdin": "Ann\nrest", "env": variables}
    alone = runs.alone(tmp_path, SCRIPT, url, **options)
    assert alone.status == 3, alone.stderr
    requests = server.requests.copy()
    server.requests.clear()

    split = runs.split(tmp_path, SCRIPT, url, by="launch", **options)

    stderr, notes = re.subn("kvstore_hvd: --split loads .* on one rank.*\n", "", split.stderr)
    assert notes == 1  # for the data set with a cache
    assert re.sub(CLOCK, "", stderr) == re.sub(CLOCK, "", alone.stderr), split.stderr
    assert (split.status, split.stdout) == (3, alone.stdout)
    assert server.requests == requests
    assert split.files() == alone.files()
    for name in set(alone.files()) - DATED:
        assert (split.folder / name).read_bytes() == (alone.folder / name).read_bytes(), name
    assert not list(temporary.glob("kvstore_hvd*"))


@pytest.mark.once
def test_each_different_error_is_shown_once_after_a_long_wait(tmp_path):
    script = """
        import os
        from kvstore_hvd import job
        os.system("sleep 5")
        print(os.environ["PYTHONHASHSEED"])
        try:
            open("no/such/file", "w")
        finally:
            1 / (2 - job.running.world.rank)
    """
    variables = {"KVSTORE_HVD_TIMEOUT": "4", "PYTHONHASHSEED": "7"}
    run = runs.split(tmp_path, script, by="launch", env=variables)
    assert (run.status, run.stdout) == (1, "7\n"), run.stderr
    usual, other = run.stderr.split("kvstore_hvd: Rank 2 has failed in another way:")
    lines = usual[usual.index("Traceback") :].splitlines()
    assert lines[1].endswith('train.py", line 7, in <module>')
    assert lines[-1] == "FileNotFoundError: [Errno 2] No such file or directory: 'no/such/file'"
    assert sum(line.startswith("  File") for line in lines) == 1
    assert "ZeroDivisionError" in other
    assert "Rank 1" not in other


@pytest.mark.once
def test_one_ranks_errors_are_shown_with_its_rank(tmp_path):
    script = """
        import os, threading
        from kvstore_hvd import job
        world = job.running.world
        assert len(set(world.gather_objects(hash("a text")))) == 1
        thread = threading.Thread(target=lambda: world.rank and int("no number"))
        thread.start()
        thread.join()
        try:
            1 / (1 - world.rank)
            os.mkdir("made")
        finally:
            os.mkdir("made at last")
    """
    run = runs.split(tmp_path, script, ranks=2, by="gloo", env={"PYTHONHASHSEED": "random"})
    assert run.status
    in_order = "In a thread of rank 1", "ValueError", "ZeroDivisionError", "Rank 1 failed"
    assert re.search(".*".join(in_order), run.stderr, re.DOTALL), run.stderr
    assert not list(run.folder.iterdir())


@pytest.mark.once
def test_one_ranks_crash_is_shown_with_its_rank(tmp_path):
    script = """
        import ctypes
        from kvstore_hvd import job
        if job.running.world.rank == 1:
            ctypes.string_at(0)
    """
    run = runs.split(tmp_path, script, ranks=2, by="launch")
    assert run.status
    for words in ("Segmentation", "line 5", "rank 1 was killed"):
        assert words in run.stderr, run.stderr
