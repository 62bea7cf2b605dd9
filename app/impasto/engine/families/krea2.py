"""Krea 2."""

from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from impasto.engine.families.base import TextParts, tokens_beyond
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.qwen_text import CAPTION_OPENING, CLOSING, SHORT_CAPTION, token_ids
from impasto.engine.families.tokens import as_latents, as_tokens, positions
from impasto.engine.tensors import Tensors

_USUAL_LAYERS = range(2, 36, 3)


class Krea2(CausalVaeFamily):
    """Krea 2. Its publisher's CFG scale is `sample.guidance` less 1."""

    block_classes = ("Krea2TransformerBlock",)
    token_dimensions: ClassVar = {"hidden_states": 1, "image_rotary_emb": 0, "attention_mask": 3}
    patch = 2

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Concatenate several layers' hidden states.

        The stock pipeline pads before `CLOSING`, but its mask and positions skip the padding.
        """
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        start = len(token_ids(tokenizer, CAPTION_OPENING))
        ids = token_ids(tokenizer, CAPTION_OPENING + caption)[: start + self._room(tokenizer)]
        chat = torch.tensor([ids + token_ids(tokenizer, CLOSING)], device=encoder.device)
        states = encoder(chat, output_hidden_states=True, use_cache=False).hidden_states
        layers = self.model.index.get("text_encoder_select_layers") or _USUAL_LAYERS
        return {"text": torch.cat([states[layer][0, start:] for layer in layers], dim=-1)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.denoiser_config
        return {"text": (SHORT_CAPTION, config["num_text_layers"] * config["text_hidden_dim"])}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        tokenizer = tokenizers["tokenizer"]
        return tokens_beyond(self._room(tokenizer), tokenizer, caption)

    def _room(self, tokenizer: Any) -> int:
        """Count the tokens that are left for the caption, since `CLOSING` is always kept."""
        return self.caption_tokens - len(token_ids(tokenizer, CLOSING))

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        noisy, text = inputs["noisy"], inputs["text"]
        tokens: torch.Tensor = denoiser(
            hidden_states=as_tokens(noisy, self.patch),
            encoder_hidden_states=text.unflatten(2, (denoiser.config.num_text_layers, -1)),
            timestep=inputs["timestep"] / 1000,
            # All text tokens are at position 0.
            position_ids=pad(positions(noisy, self.patch), (0, 0, text.shape[1], 0)),
            encoder_attention_mask=inputs.get("text_mask"),
        ).sample
        return as_latents(tokens, noisy, self.patch)


FAMILY = Krea2
