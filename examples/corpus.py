"""Real text that needs no download: the language reference that comes with Python's `help`."""

import re
from collections import Counter
from pydoc_data.topics import topics

import numpy as np


def load(size):
    """The `size` commonest words, and the text as their numbers, with the other words left out."""
    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    vocabulary = [word for word, _ in Counter(words).most_common(size)]
    numbers = {word: number for number, word in enumerate(vocabulary)}
    return vocabulary, np.array([numbers[word] for word in words if word in numbers])
