"""LoRA files for tiny models, as other trainers write them."""

import re

import torch
from safetensors.torch import save_file
from torch import nn

from impasto.engine.loading.loader import meta_model
from impasto.models.folder import ModelFolder


def write_lora(model, path, seed=0, rank=3, layers=".", prefix="diffusion_model"):
    """Write a LoRA on every matching layer, as ai-toolkit does. Return the weights' changes."""
    folder, generator = ModelFolder.open(model), torch.Generator().manual_seed(seed)
    tensors, changes = {}, {}
    for name, layer in meta_model(folder, folder.spec.components.denoiser).named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and re.search(layers, name):
            outputs, *inputs = shape = layer.weight.shape
            down = torch.randn(rank, *inputs, generator=generator) / layer.weight[0].numel() ** 0.5
            up = 0.1 * torch.randn(outputs, rank, *[1] * len(inputs[1:]), generator=generator)
            tensors[f"{prefix}.{name}.lora_A.weight"] = down
            tensors[f"{prefix}.{name}.lora_B.weight"] = up
            changes[f"{name}.weight"] = (up.flatten(1) @ down.flatten(1)).view(shape)
    save_file(tensors, path)
    return changes
