"""Z-Image.

diffusers' forward pass takes lists of unpadded rows and builds its masks in Python, so it cannot
be captured. The one here runs the same layers on a padded batch.
"""

from types import MethodType
from typing import Any, ClassVar

import torch
from diffusers.models.normalization import RMSNorm
from torch import nn
from torch.nn import functional
from torch.nn.functional import pad

from impasto.engine.families.base import TextParts
from impasto.engine.families.qwen_text import Qwen3Family
from impasto.engine.families.tokens import attend
from impasto.engine.tensors import Tensors

# The model pads text and image to a multiple of this with learned tokens, and attends to them.
_MULTIPLE = 32
_PATCH = 2
_PATCH_KEY = f"{_PATCH}-1"


class ZImage(Qwen3Family):
    block_classes = ("ZImageTransformerBlock",)
    token_dimensions: ClassVar = {"x": 1, "freqs_cis": 1}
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
            _make_lean(denoiser)
        # Z-Image's time runs from noise to image, and so does the velocity that it predicts.
        time = (1000 - inputs["timestep"]) / 1000
        velocity: torch.Tensor = denoiser(
            inputs["noisy"], time, inputs["text"], inputs.get("text_mask")
        )
        return -velocity


def _make_lean(model: Any) -> None:
    model.forward = MethodType(_forward, model)
    for layer in model.modules():
        if hasattr(layer, "processor"):
            layer.processor = _ATTEND
        elif type(layer) is RMSNorm:
            layer.__class__ = _FusedNorm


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
    rope = _rope(model, _positions(rows, columns, text, text_mask))

    filler = model.x_pad_token.expand(len(latents), -count % _MULTIPLE, -1)
    picture = torch.cat([model.all_x_embedder[_PATCH_KEY](patches), filler], dim=1)
    for block in model.noise_refiner:
        picture = block(picture, None, rope[:, : picture.shape[1]], modulation)

    is_word = text.ne(0).any(-1, keepdim=True)
    words = torch.where(is_word, model.cap_embedder(text), model.cap_pad_token)
    for block in model.context_refiner:
        words = block(words, text_mask, rope[:, picture.shape[1] :])

    tokens = torch.cat([picture, words], dim=1)
    for block in model.layers:
        tokens = block(tokens, text_mask, rope, modulation)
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


def _rope(model: Any, positions: torch.Tensor) -> torch.Tensor:
    """Return the RoPE as cosines and sines: `B, tokens, 1, pairs, 2`."""
    parts = []
    for axis, width in enumerate(model.axes_dims):
        rates = model.rope_theta ** (torch.arange(0, width, 2, device=positions.device) / -width)
        parts.append(positions[..., axis, None, None] * rates)
    angles = torch.cat(parts, dim=-1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def _rotate(heads: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
    pairs = heads.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # torch.compile cannot fuse complex numbers, though eagerly they take the fewest kernels.
        (x, y), (cos, sin) = pairs.unbind(-1), rope.unbind(-1)
        pairs = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:
        pairs = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))
    return pairs.flatten(-2).type_as(heads)


class _Attend:
    """An attention processor whose mask covers the text alone: one size for all buckets."""

    def __call__(
        self,
        attn: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: None,
        attention_mask: torch.Tensor | None,
        freqs_cis: torch.Tensor,
    ) -> torch.Tensor:
        query, key, value = (
            project(hidden_states).unflatten(-1, (attn.heads, -1))
            for project in (attn.to_q, attn.to_k, attn.to_v)
        )
        query, key = _rotate(attn.norm_q(query), freqs_cis), _rotate(attn.norm_k(key), freqs_cis)
        if attention_mask is not None:
            picture_tokens = key.shape[1] - attention_mask.shape[1]
            attention_mask = pad(attention_mask, (picture_tokens, 0), value=True)[:, None, None]
        output: torch.Tensor = attn.to_out[0](attend(query, key, value, attn_mask=attention_mask))
        return output


class _FusedNorm(nn.Module):
    """An RMS norm that saves no fp32 copy of its input, as diffusers' does six times a block."""

    weight: torch.Tensor
    eps: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)


_ATTEND = _Attend()
FAMILY = ZImage
