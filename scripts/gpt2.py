"""Checks the GPT-2 example on a published model: its logits against the transformers library's,
and its training in each mode against one process's. `make gpt2` runs it."""

import argparse
import itertools
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness.launch import ROOT, launch, run

import kvstore_hvd

sys.path.insert(0, str(ROOT / "examples" / "gpt2"))
import pretrained
from model import array, gpt2

TOLERANCE, STEPS = 1e-3, 10
FLAGS = f"--steps {STEPS} --warmup 3 --dropout 0 --length 32 --batch-size 4 --held-out 1 --sample 6"
MODES = {
    "replicated": "",
    "sharded optimizer": "--shard optimizer",
    "sharded weights": "--shard weights",
    "sliced": "--tensor 2",
    "pipelined": "--pipeline 2 --microbatches 2",
}


def sentences():
    who = "The miller", "A tired heron", "Our neighbour", "The last ferryman", "Her old teacher"
    did = "counted", "painted", "forgot", "carried", "mended"
    what = "seven baskets", "the blue door", "a box of maps", "every lantern"
    when = "before dawn.", "in the rain.", "on market day.", "without a word."
    made = [" ".join(parts) for parts in itertools.product(who, did, what, when)]
    return random.Random(0).sample(made, len(made))


def logits_error(source, python, folder):
    text, path = " ".join(sentences()[:3]), folder / "reference.npz"
    run(python, "scripts/gpt2_reference.py", source, text, path, timeout=1800).check()
    reference, config = np.load(path), pretrained.read_config(source)
    tokens = [pretrained.read_tokenizer(source).encode(text).ids]
    np.testing.assert_array_equal(tokens, reference["tokens"])
    model = kvstore_hvd.Pipeline(gpt2(config), kvstore=None)
    model.load_dict(pretrained.Weights(source, config))
    return np.abs(model(array(tokens)).asnumpy() - reference["logits"]).max()


def train(source, folder, ranks, flags):
    """The losses of the steps, and at last of the held-out text; a step's seconds; peak MiB."""
    files = folder / "text", "--model", source, "--output", folder / "gpt2.params"
    script = "examples/gpt2/finetune.py", *files, *f"{FLAGS} {flags}".split()
    printed = launch(ranks, *script, timeout=1800).check()
    losses, seconds = np.array(re.findall(r"loss (\S+) in (\S+) s", printed), float).T
    if len(losses) != STEPS:
        sys.exit(f"The script did not print {STEPS} losses:\n{printed}")
    held_out = np.log(float(re.search(r"perplexity after: (\S+)", printed)[1]))
    peak = re.search(r"peaked at (\d+)", printed)[1]
    if ranks == 1:
        print(printed)
    return np.append(losses, held_out), statistics.median(seconds), peak


def errors(args, folder):
    """Prints each difference, and yields it."""
    yield (error := logits_error(args.model, args.transformers, folder))
    print(f"The logits differ from the transformers library's by at most {error:.1e}.\n")
    (folder / "text").write_text(" ".join(sentences()))
    expected, seconds, peak = train(args.model, folder, 1, "")
    print("| Mode | Largest difference of a loss | Peak of a rank, MiB | Median step, s |")
    print(f"|---|---|---|---|\n| one process | | {peak} | {seconds:.2f} |", flush=True)
    for mode, flags in MODES.items():
        losses, seconds, peak = train(args.model, folder, 2, flags)
        yield (error := np.abs(losses - expected).max())
        print(f"| {mode} | {error:.0e} | {peak} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transformers", help="a Python that has torch and transformers")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    with tempfile.TemporaryDirectory() as folder:
        found = list(errors(parser.parse_args(), Path(folder)))
    if not all(error <= TOLERANCE for error in found):
        sys.exit(f"A difference is above {TOLERANCE}.")
