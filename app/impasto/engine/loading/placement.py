"""Fills an empty model tensor by tensor, quantising and streaming its blocks as it goes."""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from impasto.engine.device.block_swap import BlockSwapper, bytes_for, home_of
from impasto.engine.device.blocks import BlockRunner
from impasto.engine.device.host_memory import return_freed_memory
from impasto.engine.loading.quantised import QuantisedLinear, can_quantise
from impasto.engine.loading.stored_layers import (
    CAN_BE_NARROW,
    StoredLayer,
    fp8_table,
    keep_stored_dtype,
    narrow_table,
    read_codes,
)
from impasto.models.tensors import StoredTensor
from impasto.planning.plan import BYTES_PER_WEIGHT, WeightType

# Given a parameter's name and shape, returns its value on the device.
WeightSource = Callable[[str, torch.Size], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Placement:
    # Lists a model's blocks in the order in which they run.
    find_blocks: Callable[[nn.Module], Sequence[nn.Module]] = lambda _: ()
    weights: WeightType = "full"
    products: bool = False
    stream: float = 0
    overlap: bool = True
    # In place of all that: the blocks stay in their file, for `run_layerwise`.
    on_disk: bool = False
    # Or: given each block as soon as it has its weights.
    when_filled: Callable[[nn.Module], None] | None = None
    # The layers that the file has in fp8, with their scales. They stay so while they wait in RAM.
    fp8_scales: Mapping[str, float] = field(default_factory=dict)
    # The weights that stay as their file has them, if they are in RAM and not quantised.
    narrow: Mapping[str, StoredTensor] = field(default_factory=dict)

    def kind_of(self, layer: str, is_streamed: bool) -> WeightType:
        stays_in_fp8 = self.weights == "full" and is_streamed and layer in self.fp8_scales
        return "fp8" if stays_in_fp8 else self.weights

    def quantises(self, name: str, layer: nn.Linear, is_streamed: bool) -> bool:
        return self.kind_of(name, is_streamed) != "full" and can_quantise(layer)


def fill(
    module: nn.Module,
    source: WeightSource,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement | None,
    stored_buffers: Container[str] = (),
) -> None:
    narrow, persistent = placement.narrow if placement else {}, set(module.state_dict())
    # These come first, so that no copy of a large one is made on top of all the weights.
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if name in persistent and buffer.is_floating_point():
            value = source(name, buffer.shape) if name in stored_buffers else buffer
            value = value.to(device, type_of(module, name, dtype))
            if name in narrow and device.type == "cpu":
                value = narrow_table(value, narrow[name])
        else:
            value = buffer.to(device)
        path, _, own_name = name.rpartition(".")
        setattr(module.get_submodule(path), own_name, value)
    filler = _Filler(module, source, device, dtype, narrow)
    if placement:
        _fill_blocks(module, filler, device, dtype, placement)
    for layer in module.modules():
        filler.narrow_if_in_ram(layer, is_streamed=False)
        filler.fill(layer)


def refill(layers: Mapping[str, nn.Module], source: WeightSource, placement: Placement) -> None:
    """Give a filled model's layers the weights of its like, in place: graphs stay valid."""
    for path, layer in layers.items():
        for name, own in layer.named_parameters(prefix=path, recurse=False):
            home_of(own).copy_(source(name, own.shape))
        if isinstance(layer, QuantisedLinear):
            weight = source(f"{path}.weight", layer.shape)
            kind = placement.kind_of(path, is_streamed=True)
            scale = placement.fp8_scales.get(path)
            small = QuantisedLinear(weight, None, kind, placement.products, scale)
            home_of(layer.codes).copy_(small.codes)
            home_of(layer.scales).copy_(small.scales)
        elif isinstance(layer, StoredLayer):
            piece, home = placement.narrow[f"{path}.weight"], home_of(layer.codes)
            home.copy_(read_codes(piece, home.device).view(home.shape))
            if layer.meanings is not None:
                layer.meanings.copy_(torch.from_numpy(piece.fp8_table()))


class _Filler:
    def __init__(
        self,
        module: nn.Module,
        source: WeightSource,
        device: torch.device,
        dtype: torch.dtype,
        narrow: Mapping[str, StoredTensor],
    ) -> None:
        self._module, self._source, self._narrow = module, source, narrow
        self._device, self._dtype = device, dtype
        # Tied weights are one parameter under several names, of which a file holds the first.
        self._names = {parameter: name for name, parameter in module.named_parameters()}
        self._embeddings: dict[nn.Parameter, torch.Tensor] = {}

    def fill(self, layer: nn.Module) -> None:
        def read(empty: nn.Parameter) -> nn.Parameter:
            return nn.Parameter(self._source(self._names[empty], empty.shape), requires_grad=False)

        for name, empty in list(layer.named_parameters(recurse=False)):
            if empty.is_meta:
                setattr(layer, name, self._read_once(layer, empty, read))

    def narrow_if_in_ram(self, layer: nn.Module, is_streamed: bool) -> None:
        empty = dict(layer.named_parameters(recurse=False)).get("weight")
        is_in_ram = is_streamed or self._device.type == "cpu"
        if empty is None or not (is_in_ram and isinstance(layer, CAN_BE_NARROW)):
            return
        if piece := self._narrow.get(name := self._names.get(empty, "")):
            dtype = type_of(self._module, name, self._dtype)
            codes = self._read_once(layer, empty, lambda _: read_codes(piece, self._device))
            keep_stored_dtype(
                layer, codes, fp8_table(piece, self._device, dtype), dtype, is_streamed
            )

    def _read_once(
        self, layer: nn.Module, empty: nn.Parameter, read: Callable[[nn.Parameter], torch.Tensor]
    ) -> torch.Tensor:
        value = self._embeddings[empty] if empty in self._embeddings else read(empty)
        if isinstance(layer, nn.Embedding):
            self._embeddings[empty] = value
        return value


def _fill_blocks(
    module: nn.Module,
    filler: _Filler,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement,
) -> None:
    if placement.when_filled:
        for block in placement.find_blocks(module):
            placement.when_filled(block.apply(filler.fill))
        return
    names = {layer: name for name, layer in module.named_modules()}
    blocks = [block for block in placement.find_blocks(module) if _is_mostly_linear(block)]
    streamed = spread(blocks, placement.stream, _size)

    def bytes_of(layer: nn.Linear) -> list[int]:
        name = names[layer]
        return _bytes_to_stream(name, layer, placement, type_of(module, name, dtype))

    sizes = [
        bytes_for([size for layer in _linears(block) for size in bytes_of(layer)])
        for block in streamed
    ]
    streamer = BlockSwapper(device, max(sizes, default=0), placement.overlap)
    for block in blocks:
        tensors, is_streamed = [], block in streamed
        for layer in _linears(block):
            if placement.quantises(names[layer], layer, is_streamed):
                filler.fill(layer)
                tensors += _quantise(module, names[layer], placement, is_streamed)
            else:
                filler.narrow_if_in_ram(layer, is_streamed)
                filler.fill(layer)
                tensors.append(layer.codes if isinstance(layer, StoredLayer) else layer.weight)
        if is_streamed:
            BlockRunner.of(block).fetch = functools.partial(streamer.enter, streamer.add(tensors))
        if device.type == "cpu":
            return_freed_memory()
    if streamed:
        vars(module)["streamer"] = streamer


def wide_layers(module: nn.Module, dtype: torch.dtype) -> set[str]:
    """Those that their library keeps in fp32: transformers only where fp16 would overflow."""
    names = getattr(module, "_keep_in_fp32_modules", None)
    is_always = type(module).__module__.startswith("diffusers")
    return set(names) if names and (is_always or dtype == torch.float16) else set()


def type_of(module: nn.Module, name: str, dtype: torch.dtype) -> torch.dtype:
    """Of a layer or a weight, in a model of `dtype`."""
    return dtype if wide_layers(module, dtype).isdisjoint(name.split(".")) else torch.float32


def longest_stack(module: nn.Module) -> list[nn.Module]:
    """A text encoder's blocks."""
    stacks = [stack for stack in module.modules() if isinstance(stack, nn.ModuleList)]
    longest = max(stacks, key=_size)
    return list(longest)


def _quantise(
    module: nn.Module, name: str, placement: Placement, is_streamed: bool
) -> list[torch.Tensor]:
    """Returns the layer's large tensors."""
    layer = module.get_submodule(name)
    assert isinstance(layer, nn.Linear)
    kind, scale = placement.kind_of(name, is_streamed), placement.fp8_scales.get(name)
    small = QuantisedLinear(layer.weight.data, layer.bias, kind, placement.products, scale)
    # Others still hold the old layer, and with it its memory.
    del layer.weight
    module.set_submodule(name, small)
    return [small.codes, small.scales]


def _bytes_to_stream(
    name: str, layer: nn.Linear, placement: Placement, dtype: torch.dtype
) -> list[int]:
    """At least what its tensors will take, reckoned before they exist."""
    count = layer.weight.numel()
    if placement.quantises(name, layer, is_streamed=True):
        each = BYTES_PER_WEIGHT[placement.kind_of(name, is_streamed=True)]
        return [math.ceil(count * each), max(count // 64 * dtype.itemsize, 4 * layer.out_features)]
    piece = placement.narrow.get(f"{name}.weight")
    return [piece.nbytes if piece else count * dtype.itemsize]


def spread(
    blocks: Sequence[nn.Module], share: float, size: Callable[[nn.Module], int]
) -> list[nn.Module]:
    """At least that share, evenly: of each kind of block, and with gaps that hide the copies."""
    chosen, owed = [], 0.0
    for block in blocks:
        owed += share * size(block)
        if owed > 0:
            chosen.append(block)
            owed -= size(block)
    return chosen


def _linears(block: nn.Module) -> list[nn.Linear]:
    return [layer for layer in block.modules() if isinstance(layer, nn.Linear)]


def _is_mostly_linear(block: nn.Module) -> bool:
    return 2 * sum(map(_size, _linears(block))) > _size(block)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
