"""Encodings that sum a flat buffer in fewer bytes, and the table that chooses among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mxnet.ndarray import NDArray

from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.errors import MXNetValueError
from kvstore_hvd.reduce.codecs.base import Codec, Shape
from kvstore_hvd.reduce.codecs.error_feedback import ErrorFeedback
from kvstore_hvd.reduce.codecs.fp16 import Fp16
from kvstore_hvd.reduce.codecs.powersgd import PowerSGD
from kvstore_hvd.reduce.codecs.quantizers import OneBit, Quantizer, TwoBit

CODECS: dict[str, type[Codec]] = {
    "none": Codec,
    "fp16": Fp16,
    "2bit": TwoBit,
    "1bit": OneBit,
    "powersgd": PowerSGD,
}


@dataclass(frozen=True)
class Compression:
    """The settings that `set_gradient_compression` takes."""

    type: str = "none"
    options: Mapping[str, float] = field(default_factory=dict, hash=False)

    @classmethod
    def read(cls, params: Mapping[str, object]) -> Compression:
        kind = str(params.get("type")).strip().lower() if isinstance(params, Mapping) else ""
        if kind not in CODECS:
            raise MXNetValueError(
                f"Compression needs a dict whose 'type' is one of {', '.join(CODECS)}; "
                f"got {params!r}."
            )
        options = CODECS[kind].options
        names = [option.name for option in options]
        for name in params.keys() - {"type", *names}:
            valid = ", ".join(names) or "none"
            raise MXNetValueError(
                f"{kind} compression has no option {name!r}. Its options: {valid}."
            )
        return cls(kind, {option.name: option.read(kind, params) for option in options})

    @property
    def keeps_residuals(self) -> bool:
        return issubclass(CODECS[self.type], ErrorFeedback)

    @property
    def has_threshold(self) -> bool:
        return issubclass(CODECS[self.type], Quantizer)

    def codec(self, flat: NDArray, shapes: Sequence[Shape], ranks: int) -> Codec:
        chosen = CODECS[self.type]
        if dtype_name(flat) not in chosen.dtypes:
            return Codec(flat, shapes, ranks)
        return chosen(flat, shapes, ranks, **self.options)
