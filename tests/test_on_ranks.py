"""Runs tests/ranks in every rank of a job. To run a part of it by hand:

horovodrun -np 3 python -m pytest tests/ranks/test_store.py -x
"""

import re

import pytest
from launch import launch

CORE = "test_store or test_trainer or test_module or test_collectives or test_parallel_meshes"


@pytest.mark.parametrize(
    ("ranks", "controller", "chosen"),
    [
        pytest.param(3, "mpirun", "", id="3"),
        pytest.param(2, "gloo", "not thousands", id="2 under Gloo", marks=pytest.mark.once),
        pytest.param(2, "mpirun", f"{CORE} or test_docs or thousands", id="2"),
        pytest.param(1, "mpirun", "", id="1", marks=pytest.mark.once),
        pytest.param(8, "mpirun", "", id="8"),
    ],
)
def test_ranks(ranks, controller, chosen):
    # The first failure ends the job, since the ranks may be out of step after it.
    flags = ["-xq", "--color=no", "--tb=short", "-p", "no:cacheprovider"]
    arguments = "-m", "pytest", "tests/ranks", "-k", chosen, *flags
    job = launch(ranks, *arguments, controller=controller, timeout=900)
    assert len(re.findall(r"\d+ passed", job.check())) == ranks
