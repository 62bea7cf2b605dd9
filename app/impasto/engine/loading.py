"""Loads a model's components, each tensor straight to its final place and type."""

import gc
import importlib
import math
import zlib
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from impasto.catalog.model_folder import ModelFolder
from impasto_common.errors import Refused


def load(model: ModelFolder, component: str, device: torch.device, dtype: torch.dtype) -> Any:
    """A frozen module, or a tokenizer."""
    if not model.has_weights(component):
        return _class(model, component).from_pretrained(model.folder_of(component))
    if model.has_random_weights:
        module = skeleton(model, component)
        _draw_weights(module, zlib.crc32(component.encode()), device, dtype)
    else:
        module = _read_weights(model, component, device, dtype)
    return module.eval().requires_grad_(False)


def skeleton(model: ModelFolder, component: str) -> nn.Module:
    """The component's layers and shapes, with no memory behind them."""
    cls, config = _class(model, component), model.config(component)
    with init_empty_weights():
        is_diffusers = model.class_of(component)[0] == "diffusers"
        module = cls.from_config(config) if is_diffusers else cls(cls.config_class(**config))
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


def _read_weights(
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


def _draw_weights(module: nn.Module, seed: int, device: torch.device, dtype: torch.dtype) -> None:
    """Scaled so that activations keep their size, however deep the model is."""
    generator = torch.Generator(device).manual_seed(seed)
    for layer in module.modules():
        for name, empty in list(layer.named_parameters(recurse=False)):
            value = torch.empty(empty.shape, device=device, dtype=dtype)
            if value.ndim > 1:
                value.normal_(std=1 / math.sqrt(3 * value[0].numel()), generator=generator)
            else:
                value.normal_(mean=0 if name == "bias" else 1, std=0.02, generator=generator)
            setattr(layer, name, nn.Parameter(value))
    if hasattr(module, "tie_weights"):
        module.tie_weights()  # type: ignore[operator]
    # Moves the buffers, which were made for real.
    nn.Module.to(module, device)
