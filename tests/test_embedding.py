from harness.launch import launch


def test_the_sparse_backward_pass_gives_mxnets_bits_and_scans_no_table():
    launch(1, "tests/jobs/embedding.py", controller=None).check()


def test_a_switch_keeps_mxnets_own_pass():
    env = {"KVSTORE_HVD_FAST_EMBEDDING": " Off"}
    launch(1, "tests/jobs/embedding.py", controller=None, env=env).check()
