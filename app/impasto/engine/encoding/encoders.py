"""Loads text encoders or a VAE when they are first needed, and runs them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from impasto.engine.device.oom import is_oom
from impasto.engine.encoding.cache import Cache
from impasto.engine.encoding.route import Route
from impasto.engine.families.base import Family
from impasto.engine.loading.layerwise import run_layerwise
from impasto.engine.loading.loader import load, load_frozen, release_memory
from impasto.engine.loading.placement import Placement
from impasto.engine.tensors import Tensors, all_finite
from impasto_system.errors import ImpastoError

# Each input keeps its activations in VRAM during a layerwise pass: about 100 MB in klein 4B.
_MOST_IN_A_PASS = 64


class Encoding(NamedTuple):
    # What to call the input in an error.
    name: str
    # Takes the loaded components, by name.
    encode: Callable[[dict[str, Any]], Tensors]


class Encoders:
    """Components that are upcast to fp32 if a 16-bit dtype overflows in them.

    With `on_disk`, their blocks are read one at a time, for many inputs at once.
    """

    def __init__(
        self, family: Family, names: Sequence[str], route: Route, on_disk: bool = False
    ) -> None:
        self._family, self._names, self.route, self._on_disk = family, names, route, on_disk
        self._parts: dict[str, Any] = {}

    def load(self, names: Sequence[str]) -> dict[str, Any]:
        """Return these components, which then stay loaded until `unload`."""
        self._parts |= {name: self._read(name) for name in names if name not in self._parts}
        return {name: self._parts[name] for name in names}

    def cache(self, kind: str, *shaped_by: object) -> Cache:
        model, version = self._family.model, self._family.encoding_version
        encoder = model.spec.name, version, model.fingerprint(tuple(self._names))
        return Cache(kind, encoder, self.route.key, *shaped_by)

    def run(self, encoding: Encoding) -> Tensors:
        return self._run_together([encoding], lambda: None)[0]

    def run_all(
        self, encodings: Sequence[Encoding], between_blocks: Callable[[], None]
    ) -> Iterator[Tensors]:
        """Yield each encoding's result. After an OOM, halve the number that run together."""
        done, count = 0, _MOST_IN_A_PASS if self._on_disk else 1
        while group := encodings[done : done + count]:
            try:
                entries = self._run_together(group, between_blocks)
            except RuntimeError as error:
                if len(group) == 1 or not is_oom(error):
                    raise
                entries, count = [], len(group) // 2
            if not entries:
                release_memory(self.route.device)
            yield from entries
            done += len(entries)

    def unload(self) -> None:
        if self._parts:
            self._parts = {}
            release_memory(self.route.device)

    @torch.no_grad()
    def _run_together(
        self, group: Sequence[Encoding], between_blocks: Callable[[], None]
    ) -> list[Tensors]:
        calls = [partial(each.encode, self.load(self._names)) for each in group]
        with self.route.kernels():
            entries = run_layerwise(calls, between_blocks) if self._on_disk else [calls[0]()]
        overflows = [each for each, got in zip(group, entries, strict=True) if not all_finite(got)]
        if not overflows:
            return [{name: tensor.cpu() for name, tensor in entry.items()} for entry in entries]
        if self.route.dtype == torch.float32:
            raise ImpastoError(
                f"The model's {self._names[-1]} gives values that are not finite for "
                f"{overflows[0].name}.",
                "Its weights are damaged. Download or copy the model again.",
            )
        del calls
        self.unload()
        self.route = replace(self.route, dtype=torch.float32)
        return self._run_together(group, between_blocks)

    def _read(self, name: str) -> Any:
        what = self._family.model, name, self.route.device, self.route.dtype
        return load(*what, Placement(on_disk=True)) if self._on_disk else load_frozen(*what)
