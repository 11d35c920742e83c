"""The examples, launched as a user would launch them."""

import re

import pytest
from launch import launch, run


def digits(ranks, *flags):
    output = run("horovodrun", "-np", ranks, "python", "examples/digits.py", *flags).check()
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]), output


def test_digits():
    assert digits(2)[0] > 97


@pytest.mark.once
@pytest.mark.parametrize("compression", ["fp16", "2bit", "1bit", "powersgd"])
def test_digits_compressed(compression):
    """One run on 360 test images is noisy. The benchmark compares means over several seeds."""
    assert digits(2, "--compression", compression)[0] > 96


@pytest.mark.once
def test_digits_resumes_on_another_number_of_ranks(tmp_path):
    digits(3, "--shard", "--epochs", 9, "--checkpoint", tmp_path)
    accuracy, output = digits(2, "--shard", "--epochs", 10, "--checkpoint", tmp_path)
    assert "Resuming after epoch 9" in output
    assert accuracy > 96


def losses(ranks, script, *flags):
    output = launch(ranks, f"examples/{script}.py", *flags).check()
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_word_embeddings_learn_as_in_one_process():
    alone, together = (losses(ranks, "word_embeddings", "--steps", 300) for ranks in (1, 3))
    assert alone[2] < alone[1] < alone[0]
    assert together == pytest.approx(alone, 1e-3)


def test_the_transformer_has_the_same_losses_on_each_mesh():
    alone = losses(1, "transformer", "--steps", 30)
    assert alone[2] < alone[0]
    for ranks, flags in [(3, "--tensor 3"), (4, "--pipeline 2 --shard")]:
        assert losses(ranks, "transformer", "--steps", 30, *flags.split()) == pytest.approx(
            alone, 1e-3
        )
