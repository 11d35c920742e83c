"""The search for the samples' axes, on NumPy's arrays."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore_hvd.plans.layout import even_spans
from kvstore_hvd.split import layout
from kvstore_hvd.split.layout import Layout

seeded = settings(derandomize=True, max_examples=60, deadline=None)
lengths = st.integers(1, 4)
# How a block may reshape (samples, rows, width), and where the samples lie afterwards.
FORMS = {
    Layout(0): lambda x: x,
    Layout(1): lambda x: x.swapaxes(0, 1),
    Layout(0, "adjacent"): lambda x: x.reshape(-1, x.shape[2]),
    Layout(0, "interleaved"): lambda x: x.swapaxes(0, 1).reshape(-1, x.shape[2]),
}


def batch(samples, rows, width):
    return np.random.default_rng(0).normal(size=(samples, rows, width)).astype("float32")


def layouts_that_agree(function, inputs, ranks):
    """On every rank."""
    whole, found = function(inputs), []
    for span in even_spans(len(inputs), ranks):
        part = function(inputs[slice(*span)])
        options = layout.possible_layouts(whole.shape, part.shape, len(inputs), span[1] - span[0])
        found.append({o for o in options if layout.agrees(whole, part, o, len(inputs), span, 1e-3)})
    return set.intersection(*found)


@seeded
@given(
    st.sampled_from(list(FORMS)), st.integers(3, 9), st.integers(2, 4), lengths, st.integers(2, 3)
)
def test_the_true_layout_is_the_only_one_found(true, samples, rows, width, ranks):
    assert layouts_that_agree(FORMS[true], batch(samples, rows, width), ranks) == {true}


@seeded
@given(st.integers(4, 9), lengths, lengths, st.sampled_from([0, 100]))
def test_no_layout_fits_a_block_that_mixes_samples(samples, rows, width, offset):
    """Also where the values are far larger than what tells the samples apart."""
    inputs = batch(samples, rows, width)
    assert not layouts_that_agree(lambda x: x - x.mean(axis=0) + offset, inputs, 2)


@seeded
@given(st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple), max_size=4))
def test_every_candidate_has_a_sample_for_each_rank(shapes):
    found = layout.candidates(shapes, 3)
    assert all(layout.count_samples(shapes, axes) >= 3 for axes in found)
    assert bool(found) == any(length >= 3 for shape in shapes for length in shape[:2])
