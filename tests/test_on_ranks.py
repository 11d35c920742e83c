"""Runs tests/ranks in every rank of a job. To run a part of it by hand:

horovodrun -np 3 python -m pytest tests/ranks/test_store.py -x
"""

import re

import pytest
from launch import launch


@pytest.mark.parametrize(
    ("ranks", "controller"),
    [
        (3, "mpirun"),
        (2, "gloo"),
        pytest.param(2, "mpirun", marks=pytest.mark.once),
        (1, "mpirun"),
        (8, "mpirun"),
    ],
)
def test_ranks(ranks, controller):
    # The first failure ends the job, since the ranks may be out of step after it.
    arguments = [
        "-m",
        "pytest",
        "tests/ranks",
        "-xq",
        "--color=no",
        "--tb=short",
        "-p",
        "no:cacheprovider",
    ]
    job = launch(ranks, *arguments, controller=controller, timeout=500)
    assert len(re.findall(r"\d+ passed", job.check())) == ranks
