"""A short form of `make soak`."""

import pytest
from harness.launch import launch


@pytest.mark.long
@pytest.mark.once
def test_steps_and_trainers_leave_no_memory_behind():
    launch(2, "tests/jobs/soak.py", 1000, 90).check()
