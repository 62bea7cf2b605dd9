"""Z-Image.

diffusers' forward pass takes lists of unpadded rows and builds its masks in Python, so it cannot
be captured. The one here runs the same layers on a padded batch.
"""

from types import MethodType
from typing import Any

import torch
from torch.nn.functional import pad

from impasto.engine.families.base import TextParts
from impasto.engine.families.lean import (
    Rope,
    key_mask,
    rope_angles,
    rope_of,
    use_forward,
)
from impasto.engine.families.qwen_text import Qwen3Family
from impasto.engine.families.sandwich import sandwich_block
from impasto.engine.tensors import Tensors

# The model pads text and image to a multiple of this with learned tokens, and attends to them.
_MULTIPLE = 32
_PATCH = 2
_PATCH_KEY = f"{_PATCH}-1"


class ZImage(Qwen3Family):
    block_classes = ("ZImageTransformerBlock",)
    patch = _PATCH

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Encode a caption, with zeros for the learned padding, so equal lengths need no mask."""
        text = self.hidden_states(parts, caption, thinking=True, padded=False)[-2][0]
        return {"text": pad(text, (0, 0, 0, -len(text) % _MULTIPLE))}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (_MULTIPLE, self.denoiser_config["cap_feat_dim"])}

    def guide(self, prompted: torch.Tensor, plain: torch.Tensor, scale: float) -> torch.Tensor:
        # The publisher's CFG scale counts from the conditional prediction: 0 means no guidance.
        return super().guide(prompted, plain, scale + 1)

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            use_forward(self.blocks(denoiser), _block)
        # Z-Image's time runs from noise to image, and so does the velocity that it predicts.
        time = (1000 - inputs["timestep"]) / 1000
        velocity: torch.Tensor = denoiser(
            inputs["noisy"], time, inputs["text"], inputs.get("text_mask")
        )
        return -velocity


def _forward(
    model: Any,
    latents: torch.Tensor,
    time: torch.Tensor,
    text: torch.Tensor,
    text_mask: torch.Tensor | None,
) -> torch.Tensor:
    rows, columns = (side // _PATCH for side in latents.shape[3:])
    count = rows * columns
    patches = latents.reshape(len(latents), -1, rows, _PATCH, columns, _PATCH)
    patches = patches.permute(0, 2, 4, 3, 5, 1).reshape(len(latents), count, -1)
    modulation = model.t_embedder(time * model.t_scale).type_as(latents)
    positions = _positions(rows, columns, text, text_mask)
    rope = rope_of(rope_angles(positions, model.axes_dims, model.rope_theta), latents.dtype)

    filler = model.x_pad_token.expand(len(latents), -count % _MULTIPLE, -1)
    picture = torch.cat([model.all_x_embedder[_PATCH_KEY](patches), filler], dim=1)
    for block in model.noise_refiner:
        picture = block(picture, None, rope.of(slice(picture.shape[1])), modulation)

    is_word = text.ne(0).any(-1, keepdim=True)
    words = torch.where(is_word, model.cap_embedder(text), model.cap_pad_token)
    for block in model.context_refiner:
        words = block(words, key_mask(text_mask, 0, 0), rope.of(slice(picture.shape[1], None)))

    tokens, mask = torch.cat([picture, words], dim=1), key_mask(text_mask, picture.shape[1], 0)
    for block in model.layers:
        tokens = block(tokens, mask, rope, modulation)
    output: torch.Tensor = model.all_final_layer[_PATCH_KEY](tokens[:, :count], c=modulation)
    output = output.view(len(latents), rows, columns, _PATCH, _PATCH, -1)
    return output.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape)


def _positions(
    rows: int, columns: int, text: torch.Tensor, text_mask: torch.Tensor | None
) -> torch.Tensor:
    """Return `B, tokens, 3`. On the first axis the text counts from 1, and the picture is next."""
    batch, length = text.shape[:2]
    place = torch.arange(rows * columns, device=text.device).expand(batch, -1)
    lengths = length if text_mask is None else text_mask.sum(1, keepdim=True)
    picture = torch.stack([torch.ones_like(place) + lengths, place // columns, place % columns], -1)
    words = torch.arange(1, length + 1, device=text.device).expand(batch, -1)
    filled = pad(picture, (0, 0, 0, -(rows * columns) % _MULTIPLE))
    return torch.cat([filled, pad(words[..., None], (0, 2))], dim=1)


def _block(
    block: Any,
    x: torch.Tensor,
    mask: torch.Tensor | None,
    rope: Rope,
    time: torch.Tensor | None = None,
) -> torch.Tensor:
    modulation = None if time is None else block.adaLN_modulation(time)[:, None]
    return sandwich_block(block, x, mask, rope, modulation)


FAMILY = ZImage
