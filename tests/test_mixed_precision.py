from harness.launch import launch


def test_amp_does_not_cast_the_arithmetic_of_a_sum():
    launch(2, "tests/jobs/mixed_precision.py").check()
