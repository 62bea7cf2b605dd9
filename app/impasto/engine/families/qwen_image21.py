"""Qwen-Image 2.1.

Text and picture go through the same layers. The text is causal, does not see the picture, and is
modulated as at time 0.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from impasto.engine.adapters.layers import project
from impasto.engine.families.base import TextParts
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.lean import (
    Rope,
    add_gated,
    clip_fp16,
    key_mask,
    modulated_norm,
    rope_angles,
    rope_of,
    swiglu,
    use_forward,
)
from impasto.engine.families.qwen_text import CLOSING, SHORT_CAPTION, token_ids
from impasto.engine.families.sublayers import as_heads, modulation_rows
from impasto.engine.families.tokens import as_latents, as_tokens, attend, grid_points, grid_size
from impasto.engine.tensors import Tensors

# The model was trained on these very words. The denoiser sees only what follows them.
_SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_USER = "<|im_start|>user\n"


class QwenImage21(CausalVaeFamily):
    block_classes = ("QwenImage21TransformerBlock",)

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Encode a whole caption, as the last layer's states before the encoder's final norm."""
        tokenizer, encoder = parts["processor"], parts["text_encoder"].model
        # The publisher's pipeline gives an empty caption a space.
        ids = token_ids(tokenizer, _SYSTEM + _USER + (caption or " ") + CLOSING)
        with encoder.language_model.norm.register_forward_hook(lambda _, inputs, __: inputs[0]):
            states = encoder(torch.tensor([ids], device=encoder.device), use_cache=False)
        return {"text": states.last_hidden_state[0, len(token_ids(tokenizer, _SYSTEM)) :]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (SHORT_CAPTION, self.denoiser_config["context_in_dim"])}

    def encode_media(self, autoencoder: Any, pixels: Tensor) -> Tensor:
        """Encode pictures as opaque, since the VAE takes RGBA."""
        opaque = torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1)
        return super().encode_media(autoencoder, opaque)

    def decode_media(self, autoencoder: Any, latents: Tensor) -> Tensor:
        """Decode pictures, and lay them on white."""
        colours, alpha = super().decode_media(autoencoder, latents).clamp(-1, 1).split(3, dim=1)
        return 1 + (colours - 1) * (alpha + 1) / 2

    def predict(self, denoiser: Any, inputs: Tensors) -> Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            use_forward(denoiser.transformer_blocks, _block)
        noisy = inputs["noisy"]
        tokens: Tensor = denoiser(
            hidden_states=as_tokens(noisy, self.patch),
            encoder_hidden_states=inputs["text"],
            timestep=inputs["timestep"] / 1000,
            img_shapes=grid_size(noisy, self.patch),
            encoder_hidden_states_mask=inputs.get("text_mask"),
        )[0]
        return as_latents(tokens, noisy, self.patch)


def _forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: tuple[int, int],
    encoder_hidden_states_mask: Tensor | None,
) -> tuple[Tensor]:
    """Run the model without the stock forward's reads from the device, and return the picture."""
    picture, text = model.img_in(hidden_states), model.txt_in(encoder_hidden_states)
    # The last row is the text's.
    time = model.time_text_embed(pad(timestep, (0, 1)), picture)
    scale_1, gate_1, scale_2, gate_2 = modulation_rows(model.modulation(time), model.inner_dim)
    modulation = torch.stack([scale_1, gate_1.tanh(), scale_2, gate_2.tanh()])
    positions = _positions(text, encoder_hidden_states_mask, *img_shapes)
    angles = rope_angles(positions, model.pos_embed.axes_dim, model.pos_embed.theta)
    rope = rope_of(angles, text.dtype)
    mask = key_mask(encoder_hidden_states_mask, 0, picture.shape[1])
    for block in model.transformer_blocks:
        text, picture = block(text, picture, modulation, rope, mask)
    return (model.proj_out(model.norm_out(picture, time[:-1])),)


def _positions(text: Tensor, text_mask: Tensor | None, rows: int, columns: int) -> Tensor:
    """Return `B, tokens, 3`. Text counts on every axis, and the picture follows it on the first.

    diffusers counts a text's padding too, which would make a row depend on its batch.
    """
    batch, length = text.shape[:2]
    words = torch.arange(length, device=text.device)[:, None].expand(batch, -1, 3)
    spans = [(0, 1), (-rows // 2, rows // 2), (-columns // 2, columns // 2)]
    lengths = words.new_full((batch,), length) if text_mask is None else text_mask.sum(1)
    picture = grid_points(spans, text.device) + pad(lengths[:, None, None], (0, 2))
    return torch.cat([words, picture], dim=1)


def _block(
    block: Any, text: Tensor, picture: Tensor, modulation: Tensor, rope: Rope, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run a block. Each half's modulation is its scale and its gate."""
    attn, mlp, eps, length = block.attn, block.img_mlp, block.img_norm1.eps, text.shape[1]
    streams: Sequence[Tensor] = text, picture
    projected = project(_normed(streams, modulation[0], eps), attn.to_q, attn.to_k, attn.to_v)
    query, key, value = as_heads(attn, projected, rope)
    # Padding comes after the words, so causality hides it from them.
    to_text = attend(query[:, :length], key[:, :length], value[:, :length], is_causal=True)
    to_picture = attend(query[:, length:], key, value, attn_mask=mask)
    streams = _added(streams, modulation[1], attn.to_out[0](torch.cat([to_text, to_picture], 1)))
    wide = swiglu(*project(_normed(streams, modulation[2], eps), mlp.gate_layer, mlp.proj))
    text, picture = _added(streams, modulation[3], mlp.out(wide))
    return clip_fp16(text), clip_fp16(picture)


def _normed(streams: Sequence[Tensor], scales: Tensor, eps: float) -> Tensor:
    """Modulate the text and the picture, and join them, so that each layer runs once."""
    pairs = zip(streams, (scales[-1:], scales[:-1]), strict=True)
    return torch.cat([modulated_norm(x, torch.zeros_like(s), s, eps) for x, s in pairs], dim=1)


def _added(streams: Sequence[Tensor], gates: Tensor, branch: Tensor) -> list[Tensor]:
    """Add to the text and to the picture its own part of a branch."""
    parts = branch.split([x.shape[1] for x in streams], dim=1)
    return [*map(add_gated, streams, (gates[-1:], gates[:-1]), parts)]


FAMILY = QwenImage21
