"""DistributedLoader: each rank's part of the batches that one process would get from any source.

A source may shuffle by generators that differ between the ranks, so only the first rank reads it.
Of a DataLoader it reads the indices, and each rank loads its own samples.

    loader.py    the passes, as the script sees them
    feed.py      the messages between the ranks
    parts.py     cuts a batch, and empty.py guards a part that has no samples
    reader.py    reads the source, and after a load brings it to where it was
    orders.py    what a source has shuffled before we got it
"""

from kvstore_hvd.training.loader.loader import DistributedLoader

__all__ = ["DistributedLoader"]
