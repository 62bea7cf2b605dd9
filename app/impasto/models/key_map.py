"""Between a tensor's name and shape in a publisher's file, and in diffusers."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from impasto.models.layer_names import namings
from impasto.models.layouts import Config, Layout, Network
from impasto.models.numbering import NUMBERINGS
from impasto.models.tensors import StoredTensor, read_header, stored_tensors

T = TypeVar("T")
Shape = tuple[int, ...]
# Up to a block's number, and the layer in that block.
_IN_BLOCK = re.compile(r"(.*?\.\d+\.)(.*)")


class KeyMap:
    def __init__(self, layout: Layout, config: Config) -> None:
        self.layout = layout
        naming = namings().get(layout.name)
        starts = (naming.blocks if naming else {}) | layout.starts
        starts |= dict(NUMBERINGS[layout.numbering](config)) if layout.numbering else {}
        self._our_starts = starts | layout.aliases
        self._their_starts = {ours: theirs for theirs, ours in starts.items()}
        self._layers = (naming.layers if naming else {}) | layout.layers
        self._their_layers = {stack: self._reversed(stack) for stack in ("", *layout.own_layers)}
        last = config.get("num_layers", 0) - 1
        self._swapped = tuple(f"{layer.format(last=last)}." for layer in layout.swapped)

    def usual(self, name: str) -> str:
        """Of a name in diffusers or transformers, whose versions and classes differ."""
        return _renamed(name, self.layout.aliases)

    def ours(self, name: str) -> list[str]:
        """A fused layer gives several, in the order of its rows."""
        name = _renamed(re.sub(r"\.scale$", ".weight", name), self._our_starts)
        if (block := _IN_BLOCK.fullmatch(name)) and (found := _longest(block[2], self._layers)):
            return [f"{block[1]}{layer}{found[1]}" for layer in found[0]]
        return [name]

    def theirs(self, name: str) -> tuple[str, int]:
        """And its place among the layers that are fused under that name."""
        name, place = _renamed(name, self._their_starts), 0
        layers = self._their_layers.get(name.partition(".")[0], self._their_layers[""])
        if (block := _IN_BLOCK.fullmatch(name)) and (found := _longest(block[2], layers)):
            (layer, place), rest = found
            name = f"{block[1]}{layer}{rest}"
        if self.layout.scales and re.search(self.layout.scales, name):
            name = name.removesuffix("weight") + "scale"
        return name, place

    def is_swapped(self, ours: str) -> bool:
        return ours.startswith(self._swapped)

    def their_shape(self, ours: str, shape: Shape) -> Shape:
        forms = (each.theirs for each in self.layout.reshaped if re.search(each.pattern, ours))
        return _reshaped(shape, next(forms, None))

    def translate(self, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """A file's tensors as diffusers has them."""
        pieces = {}
        for name, whole in stored.items():
            if name in self.layout.transposed:
                whole = replace(whole, shape=whole.shape[::-1], is_transposed=True)
            names = self.ours(name)
            weight = stored.get(name.replace(".bias", ".weight"), whole)
            for ours, piece in zip(names, _cut(whole, len(names), weight), strict=True):
                forms = (e.ours for e in self.layout.reshaped if re.search(e.pattern, ours))
                shape = _reshaped(piece.shape, next(forms, None))
                pieces[ours] = replace(piece, shape=shape, is_swapped=self.is_swapped(ours))
        return pieces

    def _reversed(self, stack: str) -> dict[str, tuple[str, int]]:
        def stack_of(layer: str) -> str:
            own = self.layout.own_layers.items()
            return next((each for each, pattern in own if re.match(pattern, layer)), "")

        return {
            ours: (theirs, place)
            for theirs, fused in self._layers.items()
            if stack_of(theirs) == stack
            for place, ours in enumerate(fused)
        }


def network_tensors(network: Network, config: Config) -> dict[str, StoredTensor]:
    """Under their `usual` names."""
    stored: dict[str, StoredTensor] = {}
    for file in network.files:
        stored |= stored_tensors(read_header(file), network.prefix)
    return KeyMap(network.layout, config).translate(stored)


def _cut(whole: StoredTensor, count: int, weight: StoredTensor) -> Iterable[StoredTensor]:
    if count == 1:
        return [whole]
    # A fourth part, after query, key and value, takes the rest of the rows.
    rows = whole.shape[0] // 3 if count == 3 else weight.shape[-1]
    edges = [*range(0, rows * count, rows), whole.shape[0]]
    return itertools.starmap(whole.rows, itertools.pairwise(edges))


def _longest(name: str, table: Mapping[str, T]) -> tuple[T, str] | None:
    """The entry for the longest beginning of the name, and the rest of the name."""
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
