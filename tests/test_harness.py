import re
import sys

import pytest
from harness.launch import JOB_PATH, run


@pytest.mark.once
def test_a_failure_on_the_ranks_is_shown_and_hides_no_other_case():
    arguments = "tests/ranks/failing_cases.py", "--color=no", "-p", "no:cacheprovider"
    env = {"CASE_TIMEOUT": "3", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": JOB_PATH}
    job = run(sys.executable, "-m", "pytest", *arguments, env=env)
    assert job.status == 1, job.output
    assert not job.survivors
    for pattern in [
        r"test_one_rank_fails\[2 ranks\] _+\nRank 1 failed:\n.*\n.*\nE .* a wrong result",
        r"test_one_rank_dies\[2 ranks\] _+\nRank \d has died",
        r"(?s)Rank 1 did not finish in 3 s.*line \d+ in test_one_rank_hangs",
        "3 failed, 1 passed",
    ]:
        assert re.search(pattern, job.output), job.output
