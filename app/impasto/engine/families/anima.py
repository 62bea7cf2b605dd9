"""Anima."""

import functools
from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from impasto.engine.families.base import TextParts
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.tensors import Tensors


class Anima(CausalVaeFamily):
    block_classes = ("CosmosTransformerBlock",)
    token_dimensions: ClassVar = {"hidden_states": 1, "image_rotary_emb": 0}
    patch = 2
    caption_tokenizer = "t5_tokenizer"

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Encode T5's token ids, conditioned on Qwen3's states. The denoiser attends to padding."""
        encoder = parts["text_encoder"]
        words = self.caption_ids(parts["tokenizer"], caption, encoder.device)
        slots = self.caption_ids(parts["t5_tokenizer"], caption, encoder.device)
        if words.numel():
            states = encoder(words, use_cache=False).last_hidden_state
        else:
            states = words.new_zeros((1, 1, encoder.config.hidden_size), dtype=encoder.dtype)
        return {"text": parts["text_conditioner"](states, slots)[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (self.caption_tokens, self.denoiser_config["text_embed_dim"])}

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        denoiser.forward = functools.partial(_forward, denoiser)
        timestep = inputs["timestep"] / 1000
        latent: torch.Tensor = denoiser(inputs["noisy"], timestep, inputs["text"])[0]
        return latent


def _forward(
    model: Any, latent: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor
) -> tuple[torch.Tensor]:
    """Run the model without torchvision, which the stock forward needs for a mask of zeros."""
    with_mask = pad(latent, (0, 0, 0, 0, 0, 0, 0, 1))
    patches = model.patch_embed(with_mask)
    rows, columns = patches.shape[2:4]
    # The published limit, 2048 pixels, is only the length of a range that is made on each call.
    model.rope.max_size = [1, rows, columns]
    rope, tokens = model.rope(latent), patches.flatten(1, 3)
    modulation, time = model.time_embed(tokens, timestep)
    for block in model.transformer_blocks:
        tokens = block(tokens, text, time, modulation, rope)
    tokens = model.proj_out(model.norm_out(tokens, time, modulation))
    patches = tokens.view(len(latent), rows, columns, *model.config.patch_size[1:], -1)
    return (patches.permute(0, 5, 1, 3, 2, 4).reshape(latent.shape),)


FAMILY = Anima
