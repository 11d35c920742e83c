"""The names by which the hooks and the Pipeline still call `randomness`."""

from types import SimpleNamespace

from kvstore_hvd import randomness

default = SimpleNamespace(
    draw_alike=randomness.share_batches,
    note_context=randomness.note_context,
    seed_gpus=lambda _seed: None,
)
