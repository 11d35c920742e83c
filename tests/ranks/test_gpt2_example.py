"""The GPT-2 example, on a tiny random model in the published format."""

import importlib
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from harness.launch import ROOT
from kit import array, assert_close, assert_near, weights

import kvstore_hvd

pytestmark = [pytest.mark.ranks(2), pytest.mark.first_cpu, pytest.mark.splits]

WORDS, UNITS, HEADS, LAYERS, POSITIONS = 23, 12, 3, 2, 8  # two ranks get unequal slices
MODES = ["", "--shard optimizer", "--shard weights", "--tensor 2", "--pipeline 2"]
FLAGS = "--steps 2 --warmup 2 --learning-rate 0.01 --batch-size 3 --length 6 --held-out 1"
CONFIG = {
    **{"vocab_size": WORDS, "n_positions": POSITIONS, "n_embd": UNITS},
    **{"n_head": HEADS, "n_layer": LAYERS, "layer_norm_epsilon": 1e-5},
}


def random_tensors():
    layer = {"ln_1": (UNITS,), "attn.c_attn": (UNITS, 3 * UNITS), "attn.c_proj": (UNITS, UNITS)}
    layer |= {"ln_2": (UNITS,), "mlp.c_fc": (UNITS, 4 * UNITS), "mlp.c_proj": (4 * UNITS, UNITS)}
    biased = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes = {"wte.weight": (WORDS, UNITS), "wpe.weight": (POSITIONS, UNITS)}
    for name, shape in {**biased, "ln_f": (UNITS,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}


def publish(folder, prefix="transformer."):
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [f"w{number}" for number in range(WORDS)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file({prefix + k: v for k, v in random_tensors().items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "text").write_text(" ".join(words * 4))


def logits_by_numpy(tokens):
    tensors = random_tensors()

    def dense(name, x):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][tokens] + tensors["wpe.weight"][: len(tokens)]
    for h in (f"h.{n}" for n in range(LAYERS)):
        joined = dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x))
        queries, keys, values = joined.reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        odds = np.tril(np.exp(queries @ keys.swapaxes(1, 2) / np.sqrt(UNITS / HEADS)))
        x = x + dense(f"{h}.attn.c_proj", np.hstack(odds / odds.sum(-1, keepdims=True) @ values))
        up = dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        up = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
        x = x + dense(f"{h}.mlp.c_proj", up)
    return norm("ln_f", x) @ tensors["wte.weight"].T


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Each rank works in a folder of its own, as on several hosts."""
    monkeypatch.syspath_prepend(ROOT / "examples" / "gpt2")
    monkeypatch.chdir(tmp_path)
    publish(tmp_path)
    names = "finetune", "model", "pretrained"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def command(flags):
    return f"text --model . {FLAGS} --sample 1 --prompt w3 {flags}".split()


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_the_published_tensors_give_gpt2s_logits(example, tmp_path, prefix):
    publish(tmp_path, prefix)
    config, tokens = example.pretrained.read_config("."), [3, 22, 0, 7, 7]
    model = kvstore_hvd.Pipeline(example.model.gpt2(config), kvstore=None)
    model.load_dict(example.pretrained.Weights(".", config))
    assert_near(model(array([tokens])).asnumpy()[0], logits_by_numpy(tokens))


def test_all_modes_train_as_one_process(kv, example, capsys, tmp_path):
    def outcome():
        printed, net = capsys.readouterr().out, example.model.gpt2(config)
        if kv.rank == 0:
            net.load_parameters("gpt2.params")
        numbers = re.findall(r"(?:loss|before:|after:) ([\d.]+)", printed)
        return list(map(float, numbers)), re.findall("sample: .*", printed), weights(net)

    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "n_layer": 1}))  # to save time
    config, alone = example.pretrained.read_config("."), kv.split(kv.rank)
    args = example.finetune.parse_arguments(command("--dropout 0"))
    example.finetune.fine_tune(args, kvstore_hvd.Mesh(kvstore=alone))
    numbers, sample, trained = outcome()
    before, _, _, after = numbers
    assert after < before
    assert len(sample[0].split()) == 3
    for mode in MODES:
        example.finetune.main(command(f"--dropout 0 {mode}"))
        found = outcome()
        if kv.rank == 0:
            assert found[:2] == (pytest.approx(numbers, 1e-4), sample), mode
            assert_close(found[2], trained, 1e-3)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [("--length 9", "at most 8"), ("--batch-size 1", "at least 2"), ("--held-out 5", "longer")],
)
def test_flags_that_cannot_work_are_refused(example, flags, remedy):
    with pytest.raises(SystemExit, match=remedy):
        example.finetune.main(command(flags))


def test_a_variant_of_the_model_is_refused(example, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "activation_function": "relu"}))
    with pytest.raises(ValueError, match="activation_function='relu'"):
        example.pretrained.read_config(".")
