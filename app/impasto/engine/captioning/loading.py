"""Builds a vision-language model, and fills it from its files as the engine fills any other."""

from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText

from impasto.captioning.fitting import Fit
from impasto.captioning.models import Size
from impasto.captioning.vision_language import VisionLanguageFiles
from impasto.engine.loading.placement import Placement, fill, fill_buffers, parameter_count
from impasto.engine.loading.weights import StoredTensors, dtype_of, file_source
from impasto_system.errors import Refused

# transformers has nested the same weights under these names in several ways over the years.
_WRAPPERS = {"model", "language_model", "vision_model"}


def size_of(files: VisionLanguageFiles) -> Size:
    model = _empty(files, torch.float32)
    in_blocks = sum(map(parameter_count, blocks := _blocks(model)))
    others = parameter_count(model) - in_blocks
    return Size(blocks=len(blocks), block_weights=in_blocks / 1e6, other_weights=others / 1e6)


def load(files: VisionLanguageFiles, device: torch.device, dtype: torch.dtype, fit: Fit) -> Any:
    model = _empty(files, dtype)
    stored = _matched(model, files.tensors)
    dtypes = {name: dtype_of(model, name, dtype) for name in stored}
    source = file_source(stored, None, device, dtypes)
    fill_buffers(model, source, device, dtype, stored, {})
    # A token's work is too short to hide a copy behind, so swapped blocks need no pinned RAM.
    placement = Placement(
        find_blocks=_blocks, weights=fit.weights, stream=fit.stream, overlap=False
    )
    fill(model, source, device, dtype, placement)
    for layer in model.modules():
        if isinstance(layer, nn.Conv3d):
            _run_as_matmul(layer)
    return model.eval().requires_grad_(False)


def _empty(files: VisionLanguageFiles, dtype: torch.dtype) -> Any:
    config = AutoConfig.for_model(**files.config)
    if "lm_head.weight" in map(_unwrapped, files.tensors):
        config.tie_word_embeddings = False
    with init_empty_weights():
        model = AutoModelForImageTextToText.from_config(
            config, dtype=dtype, attn_implementation="sdpa"
        )
    model.tie_weights()
    return model


def _blocks(model: Any) -> list[nn.Module]:
    return list(model.get_decoder().layers)


def _matched(model: nn.Module, tensors: StoredTensors) -> StoredTensors:
    in_files = {_unwrapped(name): tensor for name, tensor in tensors.items()}
    matched = {}
    for name, wanted in model.named_parameters():
        stored = in_files.get(_unwrapped(name))
        if stored is None or stored.shape != tuple(wanted.shape):
            raise Refused(
                f"{next(iter(tensors.values())).path} lacks {name} as its config has it.",
                "It is a pruned or altered model. Choose another.",
            )
        matched[name] = stored
    return matched


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _run_as_matmul(layer: nn.Conv3d) -> None:
    """Qwen embeds each patch by a convolution of the patch's own size, which needs no cuDNN."""

    def forward(patches: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(patches.flatten(1), layer.weight.flatten(1), layer.bias)

    vars(layer)["forward"] = forward
