"""Finds each weight of a module in its model's files, and reads it to its device and dtype."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import nn

from impasto.engine.loading.quantized import can_store_fp8
from impasto.engine.loading.unpacking import read_unpacked
from impasto.engine.tensors import read_tensor
from impasto.models.folder import ModelFolder
from impasto.models.key_map import KeyMap
from impasto.models.layouts import Layout
from impasto.models.quantized.packed import PackedTensor, UnreadableQuantization
from impasto.models.tensors import StoredTensor
from impasto_system.errors import Refused

# Given a weight's name and shape, returns its value on the device.
WeightSource = Callable[[str, torch.Size], torch.Tensor]
StoredTensors = Mapping[str, StoredTensor]
Dtypes = Mapping[str, torch.dtype]


def dtype_of(module: nn.Module, name: str, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a layer or a weight in a model of `dtype`: some are kept in fp32."""
    # transformers keeps those modules in fp32 only under fp16, where they would overflow.
    applies = type(module).__module__.startswith("diffusers") or dtype == torch.float16
    in_fp32 = set(getattr(module, "_keep_in_fp32_modules", None) or ())
    return torch.float32 if applies and in_fp32.intersection(name.split(".")) else dtype


def match_weights(
    model: ModelFolder, component: str, empty: nn.Module, in_files: StoredTensors
) -> StoredTensors:
    """Give a component's tensors the names and shapes that they have in the `empty` module.

    A diffusers folder may store some under old names, which only its library can map.
    """
    part, persistent = model.parts.get(component), empty.state_dict()
    keys = KeyMap(part.layout, model.config(component)) if part else None
    buffers = {n: b for n, b in empty.named_buffers() if n in persistent and b.is_floating_point()}
    matched = {}
    for name, wanted in (buffers | dict(empty.named_parameters())).items():
        spellings = [keys.usual(name)] if keys else _spellings(name, empty)
        stored = next((in_files[each] for each in spellings if each in in_files), None)
        # A 1 x 1 convolution and a linear layer have the same weights.
        if stored and [n for n in stored.shape if n != 1] == [n for n in wanted.shape if n != 1]:
            matched[name] = replace(stored, shape=tuple(wanted.shape))
        elif isinstance(stored, PackedTensor) and _is_padded(stored.shape, wanted.shape):
            raise UnreadableQuantization(stored.path, f"quantized with padding around {name}")
        elif part and (stored or not part.layout.stand_in(name)):
            raise Refused(
                f"{part.place} lacks {component}.{name} as {model.spec.title} has it.",
                "It is a pruned or altered model. Use another file.",
            )
        elif stored:
            raise Refused(
                f"{name} in {stored.path} does not have the size that the config names.",
                "Download or copy the model again, whole.",
            )
    return matched


def file_source(
    stored: StoredTensors, layout: Layout | None, device: torch.device, dtypes: Dtypes
) -> WeightSource:
    """Read weights from their files. One that the `layout` lets them lack has a stand-in."""

    def read(name: str, shape: torch.Size) -> torch.Tensor:
        if name not in stored and layout:
            if (stand_in := layout.stand_in(name)) == "absent":
                return torch.zeros((), device=device, dtype=dtypes[name]).expand(shape)
            zeros = torch.zeros(shape, device=device, dtype=dtypes[name])
            return zeros.fill_diagonal_(1) if stand_in == "identity" else zeros
        if isinstance(packed := stored[name], PackedTensor):
            return read_unpacked(packed, device, dtypes[name])
        tensor = read_tensor(stored[name])
        if stored[name].is_fp8 and not can_store_fp8(device):
            tensor = tensor.float()
        if stored[name].scale:
            return tensor.to(device).float().mul_(stored[name].scale_factor()).to(dtypes[name])
        # Copy even on the CPU, for torch's alignment: some CPUs round differently without it.
        return tensor.to(device, dtypes[name], copy=True)

    return read


def random_source(component: str, device: torch.device, dtypes: Dtypes) -> WeightSource:
    """Draw weights, scaled so that activations keep their size however deep the model is."""
    generator = torch.Generator(device)

    def draw(name: str, shape: torch.Size) -> torch.Tensor:
        generator.manual_seed(zlib.crc32(f"{component}.{name}".encode()))
        value = torch.empty(shape, device=device, dtype=dtypes[name])
        if len(shape) > 1:
            return value.normal_(std=1 / math.sqrt(3 * math.prod(shape[1:])), generator=generator)
        return value.normal_(0 if name.endswith("bias") else 1, 0.02, generator=generator)

    return draw


def _is_padded(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Tell whether the sides were rounded up, as NVFP4 does to 16 and MXFP8 to 32."""
    return any(stored == tuple(side + -side % step for side in wanted) for step in (16, 32))


def _spellings(name: str, empty: nn.Module) -> list[str]:
    # A text encoder may have been saved with a head, or nested more or less deeply than now.
    nested = f"{getattr(empty, 'base_model_prefix', '')}.{name}", f"text_model.{name}"
    inner = name.partition(".")[2]
    # Gemma 3's files keep the names of transformers 4.
    older = inner.replace("language_model.", "language_model.model.")
    older = older.replace("vision_tower.", "vision_tower.vision_model.")
    return [name, *nested, name.replace("language_model.", ""), inner, older]
