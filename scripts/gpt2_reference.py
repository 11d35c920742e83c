"""Saves the tokens and logits that the transformers library gives: MODEL TEXT FILE.

It runs in an environment of its own, since MXNet needs an older NumPy.
"""

import sys

import numpy as np
from transformers import AutoTokenizer, GPT2LMHeadModel

source, text, path = sys.argv[1:]
tokens = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
logits = GPT2LMHeadModel.from_pretrained(source).eval()(tokens).logits
np.savez(path, tokens=tokens.numpy(), logits=logits.detach().numpy())
