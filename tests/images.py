"""A file of records for MXNet's native iterators."""

import struct
import zlib

import mxnet as mx
import numpy as np


def write(path, count):
    """Random images of 8 by 8 pixels, each with its number as its label."""
    records = mx.recordio.MXRecordIO(str(path), "w")
    for number in range(count):
        pixels = np.random.default_rng(number).bytes(8 * 8 * 3)
        header = mx.recordio.IRHeader(0, float(number), number, 0)
        records.write(mx.recordio.pack(header, _png(pixels)))
    records.close()


def _png(pixels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + pixels[start : start + 24] for start in range(0, len(pixels), 24))
    parts = (b"IHDR", struct.pack(">IIBBBBB", 8, 8, 8, 2, 0, 0, 0)), (b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in (*parts, (b"IEND", b"")))
