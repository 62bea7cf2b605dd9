"""Picks one set of weight files from the several that a component's folder often holds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_WEIGHT_FILE = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.(?P<early>fp16|bf16))?"
    r"(?:-\d+-of-(?P<shards>\d+))?(?:\.(?P<late>fp16|bf16))?\.(?P<kind>safetensors|bin)"
)


@dataclass(frozen=True)
class Weights:
    files: tuple[str, ...]
    variant: str | None
    is_safetensors: bool


def choose_weights(names: Iterable[str], *, smallest: bool = False) -> Weights | None:
    """The best complete set: safetensors first, then full precision unless `smallest`."""
    sets: dict[tuple[str, str | None, int], list[str]] = {}
    for name in sorted(names):
        if match := _WEIGHT_FILE.fullmatch(name):
            identity = match["kind"], match["early"] or match["late"], int(match["shards"] or 1)
            sets.setdefault(identity, []).append(name)
    complete = [
        Weights(tuple(files), variant, kind == "safetensors")
        for (kind, variant, shards), files in sets.items()
        if len(files) >= shards
    ]
    return max(
        complete, key=lambda w: (w.is_safetensors, bool(w.variant) == smallest), default=None
    )
