"""Chroma: FLUX.1's blocks, with T5 alone and with its padding masked."""

from types import MethodType
from typing import Any, ClassVar

import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch.nn.functional import pad

from impasto.engine.families.base import Family, TextParts
from impasto.engine.families.flux1 import run_flux
from impasto.engine.tensors import Tensors


class Chroma(Family):
    block_classes = ("ChromaTransformerBlock", "ChromaSingleTransformerBlock")
    token_dimensions: ClassVar = {"hidden_states": 1, "image_rotary_emb": 0}
    patch = 2

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Encode the caption and one token of padding, which T5 itself does not attend to."""
        tokenizer, t5 = parts["tokenizer"], parts["text_encoder"]
        words = tokenizer(caption, max_length=self.caption_tokens, truncation=True).input_ids
        ids = [*words, tokenizer.pad_token_id][: self.caption_tokens]
        tokens = torch.tensor([ids], device=t5.device)
        is_word = torch.arange(tokens.shape[1], device=t5.device)[None] < len(words)
        return {"text": t5(tokens, attention_mask=is_word).last_hidden_state[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (23, self.denoiser_config["joint_attention_dim"])}

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        if "forward" not in vars(denoiser.time_text_embed):
            _make_lean(denoiser)
        return run_flux(denoiser, inputs, attention_mask=inputs.get("text_mask"))


def _make_lean(model: Any) -> None:
    model.time_text_embed.forward = MethodType(_embed_time, model.time_text_embed)
    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        block.attn.processor = _ATTEND


def _embed_time(layer: Any, timestep: torch.Tensor) -> torch.Tensor:
    """Embed the timestep on the GPU. diffusers makes a zero on the CPU, which breaks graphs."""
    shared = torch.cat([layer.time_proj(timestep), layer.guidance_proj(timestep * 0)], dim=1)
    own = layer.mod_proj.expand(len(timestep), -1, -1)
    return torch.cat([shared[:, None].expand(-1, own.shape[1], -1), own], dim=-1).to(timestep.dtype)


class _Attend:
    """An attention processor that takes a mask of the text alone, and hides only keys.

    The blocks expand their mask to an outer product. Over all tokens that would make 17 million
    entries in each block, and leave the padding's own queries nothing to attend to.
    """

    def __call__(
        self,
        attn: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None,
        attention_mask: torch.Tensor | None,
        image_rotary_emb: tuple[torch.Tensor, torch.Tensor],
    ) -> Any:
        if attention_mask is not None:
            picture_tokens = image_rotary_emb[0].shape[0] - attention_mask.shape[-1]
            # The first token is never padding, so its row is the mask as it was given.
            attention_mask = pad(attention_mask[:, :, :1], (0, picture_tokens), value=True)
        return _STOCK(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


_STOCK, _ATTEND = FluxAttnProcessor(), _Attend()
FAMILY = Chroma
