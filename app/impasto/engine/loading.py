"""Loads a model's components, each tensor straight to its final place and type."""

import gc
import importlib
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import nn

from impasto.catalog.model_folder import ModelFolder
from impasto.engine.memory.placement import Placement, WeightSource, fill, wide_layers
from impasto.engine.single_file import component_weights
from impasto.engine.tensors import Tensors
from impasto_common.errors import Refused


def load(
    model: ModelFolder,
    component: str,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement | None = None,
) -> Any:
    """A frozen module, or a tokenizer."""
    if not model.has_weights(component):
        return _class(model, component).from_pretrained(model.folder_of(component))
    if placement is None and model.holds_its_weights:
        module = _load_with_its_library(model, component, device, dtype)
    else:
        module = skeleton(model, component)
        if model.has_random_weights:
            source = _random_weights(component, device, dtype)
        elif model.checkpoint:
            source = _copies_of(component_weights(model, component, module), device, dtype)
        else:
            source = _stored_weights(model, component, module, device, dtype)
        fill(module, source, device, dtype, placement)
    return module.eval().requires_grad_(False)


def skeleton(model: ModelFolder, component: str) -> nn.Module:
    """The component's layers and shapes, with no memory behind them."""
    cls, config = _class(model, component), model.config(component)
    is_diffusers = model.class_of(component)[0] == "diffusers"
    with init_empty_weights():
        module = cls.from_config(config) if is_diffusers else cls(cls.config_class(**config))
    if not is_diffusers:
        module.tie_weights()
    assert isinstance(module, nn.Module)
    return module


def release_memory(device: torch.device) -> None:
    """Hand the card to the next stage."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _class(model: ModelFolder, component: str) -> Any:
    library, name = model.class_of(component)
    try:
        return getattr(importlib.import_module(library), name)
    except AttributeError:
        raise Refused(
            f"The model's {component} is a {name}, which {library} does not have.",
            "Use a model in diffusers' standard layout, or update Impasto.",
        ) from None


def _load_with_its_library(
    model: ModelFolder, component: str, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    weights, folder = model.weights(component), model.folder_of(component)
    dtype_argument = "torch_dtype" if model.class_of(component)[0] == "diffusers" else "dtype"
    incomplete = Refused(
        f"The weights in {folder} lack some of the layers that its config names.",
        "Download or copy the model again, whole.",
    )
    try:
        module, report = _class(model, component).from_pretrained(
            str(folder),
            variant=weights.variant,
            use_safetensors=weights.is_safetensors,
            device_map={"": device},
            output_loading_info=True,
            **{dtype_argument: dtype},
        )
    except NotImplementedError as error:
        if "meta tensor" not in str(error):
            raise
        raise incomplete from error
    # transformers only warns, and leaves such layers random.
    if report["missing_keys"]:
        raise incomplete
    assert isinstance(module, nn.Module)
    return module


def _stored_weights(
    model: ModelFolder, component: str, empty: nn.Module, device: torch.device, dtype: torch.dtype
) -> WeightSource:
    weights, folder = model.weights(component), model.folder_of(component)
    files: dict[str, Path] = {}
    for path in (folder / name for name in weights.files if weights.is_safetensors):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    if any(name not in files for name, _ in empty.named_parameters()):
        # Old names and pickled files need the library. Only small models still have them.
        whole = _load_with_its_library(model, component, torch.device("cpu"), dtype).state_dict()
        return _copies_of(whole, device, dtype)

    def read(name: str, shape: torch.Size) -> torch.Tensor:
        is_wide = not wide_layers(empty, dtype).isdisjoint(name.split("."))
        # Opened anew each time, since the pages of a mapped file count as memory in use.
        with safe_open(files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise Refused(
                f"{name} in {files[name]} does not have the size that the config names.",
                "Download or copy the model again, whole.",
            )
        return tensor.to(device, torch.float32 if is_wide else dtype, copy=True)

    return read


def _copies_of(weights: Tensors, device: torch.device, dtype: torch.dtype) -> WeightSource:
    return lambda name, _: weights[name].to(device, dtype, copy=True).contiguous()


def _random_weights(component: str, device: torch.device, dtype: torch.dtype) -> WeightSource:
    """Scaled so that activations keep their size, however deep the model is."""
    generator = torch.Generator(device)

    def draw(name: str, shape: torch.Size) -> torch.Tensor:
        generator.manual_seed(zlib.crc32(f"{component}.{name}".encode()))
        value = torch.empty(shape, device=device, dtype=dtype)
        if len(shape) > 1:
            return value.normal_(std=1 / math.sqrt(3 * math.prod(shape[1:])), generator=generator)
        return value.normal_(0 if name.endswith("bias") else 1, 0.02, generator=generator)

    return draw
