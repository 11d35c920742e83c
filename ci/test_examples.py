"""The examples, launched as a newcomer would: in new processes, and with no variable set."""

import re

import pytest
from harness.launch import LOCAL_MPIRUN, ROOT, run
from ranks.test_gpt2_example import command, publish


def digits(ranks, *flags):
    script = "python", "examples/digits.py", *flags
    output = run("horovodrun", "-np", ranks, *script, bare=True).check()
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]), output


def test_digits():
    assert digits(2)[0] > 97


@pytest.mark.once
@pytest.mark.long
def test_digits_resumes_on_another_number_of_ranks(tmp_path):
    flags = "--shard", "--compression", "powersgd", "--checkpoint", tmp_path
    digits(3, "--epochs", 5, *flags)
    accuracy, output = digits(2, "--epochs", 6, *flags)
    assert "Resuming after epoch 5" in output
    assert accuracy > 90


def losses(ranks, name, *flags, cwd=ROOT):
    script = "python", ROOT / "examples" / f"{name}.py", *flags
    output = run(*LOCAL_MPIRUN, "-np", ranks, *script, cwd=cwd, bare=True).check()
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


@pytest.mark.once
@pytest.mark.long
def test_word_embeddings_learn_as_in_one_process():
    alone, together = (losses(ranks, "word_embeddings", "--steps", 200) for ranks in (1, 3))
    assert alone[1] < alone[0]
    assert together == pytest.approx(alone, 1e-3)


@pytest.mark.once
@pytest.mark.long
def test_the_recommender_learns_as_in_one_process_and_resumes(tmp_path):
    alone = losses(1, "recommender", "--steps", 100)
    first, second = (
        losses(2, "recommender", "--steps", steps, "--checkpoint", tmp_path) for steps in (50, 100)
    )
    assert alone[1] < alone[0]
    assert first + second == pytest.approx(alone, 1e-3)


@pytest.mark.once
def test_gpt2_is_fine_tuned(tmp_path):
    publish(tmp_path)
    flags = command("--shard weights --steps 20")
    found = losses(2, "gpt2/finetune", *flags, cwd=tmp_path)
    assert found[-1] < 0.8 * found[0]
    assert (tmp_path / "gpt2.params").exists()


@pytest.mark.once
@pytest.mark.long
def test_the_transformer_has_the_same_losses_on_each_mesh():
    alone = losses(1, "transformer", "--steps", 20)
    assert alone[1] < alone[0]
    for ranks, flags in [(2, "--tensor 2"), (2, "--pipeline 2")]:
        assert losses(ranks, "transformer", "--steps", 20, *flags.split()) == pytest.approx(
            alone, 1e-3
        )
