"""Krea 2."""

from typing import Any, ClassVar

import torch
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from impasto.engine.families.base import TextParts
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.qwen_chat import CAPTION_OPENING, CLOSING, token_ids
from impasto.engine.tensors import Tensors

_TOKENS = 512
_SHORT_CAPTION = 64
_USUAL_LAYERS = range(2, 36, 3)


class Krea2(CausalVaeFamily):
    """`sample.guidance` is counted as in other families: Krea's own scale is that less 1."""

    block_classes = ("Krea2TransformerBlock",)
    adapted_layers = r"transformer_blocks\.\d+\.(attn|ff)\..*"
    token_dimensions: ClassVar = {"hidden_states": 1, "image_rotary_emb": 0, "attention_mask": 3}
    patch = 2

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Several layers' states side by side.

        The stock pipeline pads before the closing, but its mask and positions skip the padding.
        """
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        start = len(token_ids(tokenizer, CAPTION_OPENING))
        ids = token_ids(tokenizer, CAPTION_OPENING + caption)[: start + _room(tokenizer)]
        chat = torch.tensor([ids + token_ids(tokenizer, CLOSING)], device=encoder.device)
        states = encoder(chat, output_hidden_states=True, use_cache=False).hidden_states
        layers = self.model.index.get("text_encoder_select_layers") or _USUAL_LAYERS
        return {"text": torch.cat([states[layer][0, start:] for layer in layers], dim=-1)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.model.config("transformer")
        return {"text": (_SHORT_CAPTION, config["num_text_layers"] * config["text_hidden_dim"])}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        tokenizer = tokenizers["tokenizer"]
        return max(0, len(token_ids(tokenizer, caption)) - _room(tokenizer))

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        patches, text = pixel_unshuffle(inputs["noisy"][:, :, 0], self.patch), inputs["text"]
        rows, columns = patches.shape[2:]
        grid = torch.meshgrid(
            [torch.arange(count, device=text.device) for count in (1, rows, columns)], indexing="ij"
        )
        tokens: torch.Tensor = denoiser(
            hidden_states=patches.flatten(2).transpose(1, 2),
            encoder_hidden_states=text.unflatten(2, (denoiser.config.num_text_layers, -1)),
            timestep=inputs["timestep"] / 1000,
            # All of the text lies at the origin.
            position_ids=pad(torch.stack(grid, dim=-1).flatten(0, 2), (0, 0, text.shape[1], 0)),
            encoder_attention_mask=inputs.get("text_mask"),
        ).sample
        patches = tokens.transpose(1, 2).unflatten(2, (rows, columns))
        return pixel_shuffle(patches, self.patch).unsqueeze(2)


def _room(tokenizer: Any) -> int:
    """For the caption's tokens: the closing is always kept."""
    return _TOKENS - len(token_ids(tokenizer, CLOSING))


FAMILY = Krea2
