"""Writes a safetensors file tensor by tensor. The library needs all of them in RAM at once."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from impasto.catalog.pieces import TYPES
from impasto_common.files import replacing

# By their names in numpy and torch: the name in the file, and the bytes of one value.
_TYPES = {name: (stored, width) for stored, (name, width) in TYPES.items()}


@dataclass(frozen=True)
class Deferred:
    """A tensor that is fetched only when its turn comes. `read` may give it as plain bytes."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray[Any, Any]]


Storable = Mapping[str, np.ndarray[Any, Any] | Deferred]


def write_tensors(path: Path, tensors: Storable, metadata: Mapping[str, str]) -> None:
    # The widest first, so that each is aligned.
    ordered = sorted(tensors, key=lambda name: -_TYPES[str(tensors[name].dtype)][1])
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    start = 0
    for name in ordered:
        (kind, width), shape = _TYPES[str(tensors[name].dtype)], tensors[name].shape
        end = start + width * math.prod(shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in (tensors[name] for name in ordered):
            array = tensor.read() if isinstance(tensor, Deferred) else tensor
            file.write(np.ascontiguousarray(array).data)
