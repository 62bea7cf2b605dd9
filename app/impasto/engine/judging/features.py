"""Describes a picture as patches, at several levels: by colour, and as DINOv2 sees them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import layer_norm, normalize, unfold
from transformers import AutoModel

# A `patches, width` tensor of unit vectors for each level. The first level is colour.
Features = list[torch.Tensor]
SIDE = 224
_COLOUR_SIDE = 32
# Radians for half of the range of a channel. Colours a third of the range apart do not match.
_COLOUR_PITCH = 3
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Describer:
    """Finds features on the CPU, which always has room. With no model `folder`, colour alone."""

    def __init__(self, folder: Path | None) -> None:
        self._model: Any = folder and AutoModel.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, disable_mmap=True
        )

    @torch.no_grad()
    def __call__(self, picture: Image.Image) -> Features:
        colours = _pixels(picture, _COLOUR_SIDE, Image.Resampling.BOX) * 2 - 1
        angles = _COLOUR_PITCH * unfold(colours, 3, stride=2).T
        levels = [torch.cat([angles.cos(), angles.sin()], dim=1)]
        if self._model:
            pixels = (_pixels(picture, SIDE, Image.Resampling.BICUBIC) - _MEAN) / _STD
            output = self._model(pixels[None], output_hidden_states=True)
            # The last layer knows what a thing is, and the early ones what sets this one apart.
            depth = len(output.hidden_states) - 1
            early = (output.hidden_states[depth // share] for share in (4, 2))
            layers = [*(layer_norm(x, x.shape[-1:]) for x in early), output.last_hidden_state]
            patches = (SIDE // self._model.config.patch_size) ** 2
            levels += [layer[0, -patches:] for layer in layers]
        return [normalize(level, dim=1) for level in levels]


def _pixels(picture: Image.Image, side: int, method: Image.Resampling) -> torch.Tensor:
    """Squeeze the picture to a square, since a crop could cut the subject off."""
    square = np.array(picture.convert("RGB").resize((side, side), method))
    return torch.from_numpy(square).permute(2, 0, 1) / 255
