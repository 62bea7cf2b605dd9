"""Translates names and shapes between a publisher's file and diffusers."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from impasto.models.layouts import Layout
from impasto.models.numbering import NUMBERINGS
from impasto.models.specs import Config
from impasto.models.tensors import BankedHead, InterleavedPart, StoredTensor

T = TypeVar("T")
Shape = tuple[int, ...]
# Splits a name into the part up to a block's number, and the layer within that block.
_IN_BLOCK = re.compile(r"(.*?\.\d+\.)(.*)")


class KeyMap:
    """Maps tensor and layer names between diffusers (`ours`) and the publisher (`theirs`)."""

    def __init__(self, layout: Layout, config: Config) -> None:
        self.layout = layout
        numbered = NUMBERINGS[layout.numbering](config) if layout.numbering else ()
        starts = layout.starts | dict(numbered)
        self._our_starts = starts | layout.aliases
        self._their_starts = {ours: theirs for theirs, ours in starts.items()}
        self._our_layers = layout.layers | layout.layer_aliases
        self._their_layers = {stack: self._reversed(stack) for stack in ("", *layout.own_layers)}
        last = config.get("num_layers", 0) - 1
        self._swapped = tuple(f"{layer.format(last=last)}." for layer in layout.swapped)
        self._head_width = config[layout.interleaved_by] if layout.interleaved_by else None
        # The names in diffusers of a bank's heads, and each one's place in the file's layer.
        self._heads: dict[str, tuple[str, int]] = {}
        if bank := layout.head_bank:
            self._heads = {f"{bank.ours}.{n}": (bank.theirs, n) for n in range(config[bank.count])}

    def spellings(self) -> list[str]:
        """List every name fragment in the map, both published and diffusers'."""
        layers = itertools.chain(*self._our_layers.values())
        return [*self._our_starts, *self._our_starts.values(), *self._our_layers, *layers]

    def usual(self, name: str) -> str:
        """Normalise a name from diffusers or transformers, whose versions and classes differ."""
        return _renamed(name, self.layout.aliases)

    def ours(self, name: str) -> list[str]:
        """Return the names in diffusers. A fused layer has several, in the order of its rows."""
        if self.is_head_bank(name):
            return [head + name.removeprefix(bank) for head, (bank, _) in self._heads.items()]
        name = _renamed(re.sub(r"\.scale$", ".weight", name), self._our_starts)
        if (block := _IN_BLOCK.fullmatch(name)) and (found := _longest(block[2], self._our_layers)):
            layers, rest = found
            return [f"{block[1]}{layer}{rest}" for layer in layers]
        return [name]

    def theirs(self, name: str) -> tuple[str, int]:
        """Return the published name, and the layer's index within it if several are fused."""
        if found := _longest(name, self._heads):
            (bank, place), rest = found
            return bank + rest, place
        name, place = _renamed(name, self._their_starts), 0
        layers = self._their_layers.get(name.partition(".")[0], self._their_layers[""])
        if (block := _IN_BLOCK.fullmatch(name)) and (found := _longest(block[2], layers)):
            (layer, place), rest = found
            name = f"{block[1]}{layer}{rest}"
        if self.layout.scales and re.search(self.layout.scales, name):
            name = name.removesuffix("weight") + "scale"
        return name, place

    def is_head_bank(self, theirs: str) -> bool:
        bank = self.layout.head_bank
        return bool(bank and f"{theirs}.".startswith(f"{bank.theirs}."))

    def is_swapped(self, ours: str) -> bool:
        return ours.startswith(self._swapped) or self.is_swapped_in_blocks(ours)

    def is_swapped_in_blocks(self, ours: str) -> bool:
        block = _IN_BLOCK.fullmatch(ours)
        layers = tuple(f"{layer}." for layer in self.layout.swapped_in_blocks)
        return bool(block and f"{block[2]}.".startswith(layers))

    def their_shape(self, ours: str, shape: Shape) -> Shape:
        forms = (each.theirs for each in self.layout.reshaped if re.search(each.pattern, ours))
        return _reshaped(shape, next(forms, None))

    def translate(self, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Convert a file's tensors to diffusers' names and shapes, splitting fused layers."""
        tensors = {}
        for name, whole in stored.items():
            if name in self.layout.transposed:
                whole = replace(whole, shape=whole.shape[::-1], is_transposed=True)
            names = self.ours(name)
            if not names[0].startswith(self.layout.owns):
                continue
            weight = stored.get(name.replace(".bias", ".weight"), whole)
            parts = [whole]
            if self.is_head_bank(name):
                parts = [*BankedHead.all_of(whole, len(names))]
            elif len(names) > 1 and self._head_width:
                parts = [*InterleavedPart.all_of(whole, len(names), self._head_width)]
            elif len(names) > 1:
                spans = fused_rows(len(names), whole.shape[0], weight.shape[-1])
                parts = [whole.rows(start, end) for start, end in spans]
            for ours, part in zip(names, parts, strict=True):
                forms = (e.ours for e in self.layout.reshaped if re.search(e.pattern, ours))
                shape = _reshaped(part.shape, next(forms, None))
                tensors[ours] = replace(part, shape=shape, is_swapped=self.is_swapped(ours))
        return tensors

    def _reversed(self, stack: str) -> dict[str, tuple[str, int]]:
        def stack_of(layer: str) -> str:
            own = self.layout.own_layers.items()
            return next((each for each, pattern in own if re.match(pattern, layer)), "")

        return {
            ours: (theirs, place)
            for theirs, fused in self.layout.layers.items()
            if stack_of(theirs) == stack
            for place, ours in enumerate(fused)
        }


def fused_rows(parts: int, outputs: int, inputs: int) -> list[tuple[int, int]]:
    """Return the row ranges of equal parts, or of query, key, value and a fourth with the rest."""
    rows = outputs // parts if parts <= 3 else inputs
    return list(itertools.pairwise([*(place * rows for place in range(parts)), outputs]))


def _longest(name: str, table: Mapping[str, T]) -> tuple[T, str] | None:
    """Return the entry for the name's longest dotted prefix, and the rest of the name."""
    start = name
    while start and start not in table:
        start = start.rpartition(".")[0]
    return (table[start], name.removeprefix(start)) if start else None


def _renamed(name: str, starts: Mapping[str, str]) -> str:
    return "".join(_longest(name, starts) or [name])


def _reshaped(shape: Shape, form: Shape | None) -> Shape:
    if form is None:
        return shape
    form = tuple(size or shape[0] for size in form)
    return tuple(math.prod(shape) // -math.prod(form) if size < 0 else size for size in form)
