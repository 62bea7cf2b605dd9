"""Fills an empty model tensor by tensor, quantizing and swapping its blocks as it goes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from impasto.engine.device.block_swap import BlockSwapper, bytes_for, home_of
from impasto.engine.device.blocks import BlockRunner
from impasto.engine.device.host_memory import return_freed_memory
from impasto.engine.loading.quantized import QuantizedLinear, can_quantize
from impasto.engine.loading.stored_layers import (
    StoredLayer,
    can_hold,
    keep_stored_dtype,
    mark_as_packed,
    read_codes,
)
from impasto.engine.loading.weights import StoredTensors, WeightSource, dtype_of
from impasto.models.quantized.packed import PackedTensor
from impasto.planning.plan import BYTES_PER_WEIGHT, Plan, WeightType


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a model's weights are kept, and in what form. See `Plan` for the shared fields."""

    # Lists a model's blocks in the order in which they run.
    find_blocks: Callable[[nn.Module], Sequence[nn.Module]] = lambda _: ()
    weights: WeightType = "full"
    products: bool = False
    exact_backward: bool = False
    rotate: bool = True
    stream: float = 0
    overlap: bool = True
    # Instead of the above: leave the blocks in their file, for `run_layerwise`.
    on_disk: bool = False
    # Or instead: call this on each block as soon as it has its weights.
    when_filled: Callable[[nn.Module], None] | None = None
    # The loader sets these two. `as_stored` weights keep their file's dtype while they are in RAM,
    # and packed ones wherever they are.
    as_stored: StoredTensors = field(default_factory=dict)
    # These layers are in fp8 in their file, and are swapped as fp8 layers with the same values.
    fp8_scales: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: Plan, find_blocks: Callable[[nn.Module], Sequence[nn.Module]]) -> "Placement":
        return cls(
            find_blocks=find_blocks,
            weights=plan.weights,
            products=plan.products,
            exact_backward=plan.exact_backward,
            rotate=plan.rotate,
            stream=plan.stream,
            overlap=plan.overlap,
        )

    def weight_type(self, path: str, is_swapped: bool) -> WeightType:
        stays_in_fp8 = self.weights == "full" and is_swapped and path in self.fp8_scales
        return "fp8" if stays_in_fp8 else self.weights

    def quantize(
        self, path: str, weight: torch.Tensor, bias: torch.Tensor | None, is_swapped: bool
    ) -> QuantizedLinear:
        kind = self.weight_type(path, is_swapped)
        options = {"rotate": self.rotate, "exact_backward": self.exact_backward}
        scale = self.fp8_scales.get(path)
        return QuantizedLinear(weight, bias, kind, self.products, scale, **options)


def fill_buffers(
    module: nn.Module,
    source: WeightSource,
    device: torch.device,
    dtype: torch.dtype,
    stored: StoredTensors,
    as_stored: StoredTensors,
) -> None:
    """Move an empty model's buffers to the device, reading those that are `stored`."""
    persistent = set(module.state_dict())
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        value = source(name, buffer.shape) if name in stored else buffer
        is_weight = name in persistent and buffer.is_floating_point()
        value = value.to(device, dtype_of(module, name, dtype) if is_weight else None)
        table = as_stored.get(name)
        if table and not table.scale and device.type == "cpu" and value.dtype == torch.float32:
            # A position table is only added, which upcasts 16 bits but not fp8. bf16 holds fp8.
            value = value.to(torch.bfloat16 if table.is_fp8 else getattr(torch, table.dtype))
        path, _, own_name = name.rpartition(".")
        setattr(module.get_submodule(path), own_name, value)


def fill(
    module: nn.Module,
    source: WeightSource,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement,
) -> None:
    """Give an empty model its parameters."""
    filler = _Filler(module, source, device, dtype, placement)
    blocks = placement.find_blocks(module)
    if placement.when_filled:
        for block in blocks:
            placement.when_filled(block.apply(filler.fill_layer))
    elif linear_blocks := [block for block in blocks if is_mostly_linear(block)]:
        filler.fill_blocks(linear_blocks)
    for layer in module.modules():
        filler.fill_layer(layer)


def refill(layers: Mapping[str, nn.Module], source: WeightSource, placement: Placement) -> None:
    """Copy other weights of the same shapes into a filled model's layers, wherever they are."""
    for path, layer in layers.items():
        for name, own in layer.named_parameters(prefix=path, recurse=False):
            home_of(own).copy_(source(name, own.shape))
        if isinstance(layer, QuantizedLinear):
            new = placement.quantize(path, source(f"{path}.weight", layer.shape), None, True)
            home_of(layer.codes).copy_(new.codes)
            home_of(layer.scales).copy_(new.scales)
        elif isinstance(layer, StoredLayer):
            stored, home = placement.as_stored[f"{path}.weight"], home_of(layer.codes)
            home.copy_(read_codes(stored, home.device))
            if layer.fp8_table is not None:
                layer.fp8_table.copy_(torch.from_numpy(stored.fp8_table()))
            if isinstance(stored, PackedTensor) and stored.input_scales:
                assert layer.input_scales is not None
                layer.input_scales.copy_(torch.from_numpy(stored.input_scales.values()))


def spread(
    blocks: Sequence[nn.Module], share: float, size: Callable[[nn.Module], int]
) -> list[nn.Module]:
    """Pick at least `share` of the blocks, spaced evenly so that compute can hide the copies."""
    chosen, owed = [], 0.0
    for block in blocks:
        owed += share * size(block)
        if owed > 0:
            chosen.append(block)
            owed -= size(block)
    return chosen


def linear_layers(block: nn.Module) -> list[nn.Linear]:
    return [layer for layer in block.modules() if isinstance(layer, nn.Linear)]


def is_mostly_linear(block: nn.Module) -> bool:
    """Tell whether a block is worth quantizing and swapping."""
    return 2 * sum(map(parameter_count, linear_layers(block))) > parameter_count(block)


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@dataclass
class _Filler:
    module: nn.Module
    source: WeightSource
    device: torch.device
    dtype: torch.dtype
    placement: Placement

    def __post_init__(self) -> None:
        self._paths = {layer: path for path, layer in self.module.named_modules()}
        # Tied weights are one parameter under several names, of which a file holds the first.
        self._names = {parameter: name for name, parameter in self.module.named_parameters()}
        self._embeddings: dict[str, torch.Tensor] = {}

    def fill_blocks(self, blocks: Sequence[nn.Module]) -> None:
        """Fill the blocks' linear layers, handing each block to the swapper before the next."""
        swapped = spread(blocks, self.placement.stream, parameter_count)
        slot_bytes = max(map(self._bytes_to_swap, swapped), default=0)
        swapper = BlockSwapper(self.device, slot_bytes, self.placement.overlap)
        for block in blocks:
            is_swapped, tensors = block in swapped, []
            for layer in linear_layers(block):
                tensors += self._fill_linear(layer, is_swapped)
            if is_swapped:
                BlockRunner.of(block).fetch = functools.partial(swapper.enter, swapper.add(tensors))
                swapper.attach_to(self.module)
            if self.device.type == "cpu":
                return_freed_memory()

    def fill_layer(self, layer: nn.Module, is_swapped: bool = False) -> None:
        """Fill a layer's own parameters. In RAM, its weight keeps its file's dtype if it can."""
        is_in_ram = is_swapped or self.device.type == "cpu"
        empty = dict(layer.named_parameters(recurse=False)).get("weight")
        name = "" if empty is None else self._names.get(empty, "")
        stored = self.placement.as_stored.get(name)
        if stored and (is_in_ram or isinstance(stored, PackedTensor)) and can_hold(layer, stored):
            dtype = dtype_of(self.module, name, self.dtype)
            codes = self._read_once(layer, name, functools.partial(read_codes, stored, self.device))
            table = None
            if stored.is_fp8:
                table = torch.from_numpy(stored.fp8_table()).to(self.device, dtype)
            keep_stored_dtype(layer, codes, table, dtype, is_swapped)
            if isinstance(stored, PackedTensor):
                mark_as_packed(layer, stored)
        self._read_parameters(layer)

    def _fill_linear(self, layer: nn.Linear, is_swapped: bool) -> list[torch.Tensor]:
        """Fill or replace a block's layer, and return its large tensors."""
        if not self._is_quantized(layer, is_swapped):
            self.fill_layer(layer, is_swapped)
            return [layer.codes if isinstance(layer, StoredLayer) else layer.weight]
        self._read_parameters(layer)
        path = self._paths[layer]
        quantized = self.placement.quantize(path, layer.weight.data, layer.bias, is_swapped)
        # Other references to the old layer remain, and would keep its weight in memory.
        del layer.weight
        self.module.set_submodule(path, quantized)
        return [quantized.codes, quantized.scales]

    def _read_parameters(self, layer: nn.Module) -> None:
        def read(empty: nn.Parameter) -> nn.Parameter:
            return nn.Parameter(self.source(self._names[empty], empty.shape), requires_grad=False)

        for own_name, empty in list(layer.named_parameters(recurse=False)):
            if empty.is_meta:
                value = self._read_once(layer, self._names[empty], functools.partial(read, empty))
                setattr(layer, own_name, value)

    def _read_once(
        self, layer: nn.Module, name: str, read: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        """Read a weight, unless it is tied to an embedding that has been read."""
        value = self._embeddings[name] if name in self._embeddings else read()
        if isinstance(layer, nn.Embedding):
            self._embeddings[name] = value
        return value

    def _is_quantized(self, layer: nn.Linear, is_swapped: bool) -> bool:
        kind = self.placement.weight_type(self._paths[layer], is_swapped)
        return kind != "full" and can_quantize(layer)

    def _bytes_to_swap(self, block: nn.Module) -> int:
        """Return an upper bound on the size of a block's large tensors, before they exist."""
        sizes = []
        for layer in linear_layers(block):
            path, count = self._paths[layer], layer.weight.numel()
            itemsize = dtype_of(self.module, path, self.dtype).itemsize
            if self._is_quantized(layer, is_swapped=True):
                each = BYTES_PER_WEIGHT[self.placement.weight_type(path, is_swapped=True)]
                scales = max(count // 64 * itemsize, 4 * sum(layer.weight.shape))
                sizes += [math.ceil(count * each), scales]
            else:
                stored = self.placement.as_stored.get(f"{path}.weight")
                sizes.append(stored.nbytes if stored else count * itemsize)
        return bytes_for(sizes)
