"""FLUX.1."""

from functools import cached_property
from typing import Any, ClassVar

import torch

from impasto.engine.families import clip
from impasto.engine.families.base import Family, TextParts
from impasto.engine.families.tokens import as_latents, as_tokens, positions
from impasto.engine.tensors import Tensors
from impasto.models.single_file.lineage import derivative_of


class Flux1(Family):
    block_classes = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    token_dimensions: ClassVar = {"hidden_states": 1, "image_rotary_emb": 0}
    carried = ("hidden_states", "encoder_hidden_states")
    patch = 2
    caption_tokenizer = "tokenizer_2"

    @cached_property
    def has_distilled_guidance(self) -> bool:
        # schnell and de-distilled models both lack a guidance layer, but only the latter need CFG.
        has_layer = self.denoiser_config.get("guidance_embeds")
        return bool(has_layer or derivative_of(self.model, self.settings.model.is_base))

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        t5 = parts["text_encoder_2"]
        tokens = self.caption_ids(parts["tokenizer_2"], caption, t5.device, padding="max_length")
        summary = clip.encode(parts, caption, self.caption_tokens)
        return {"text": t5(tokens).last_hidden_state[0], "pooled": summary.pooler_output[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.denoiser_config
        return {
            "text": (self.caption_tokens, config["joint_attention_dim"]),
            "pooled": (config["pooled_projection_dim"],),
        }

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        # Training at guidance 1 leaves the distilled guidance working.
        given = inputs.get("guidance", torch.ones_like(inputs["timestep"]))
        guidance = given if denoiser.config.guidance_embeds else None
        return run_flux(denoiser, inputs, guidance=guidance, pooled_projections=inputs["pooled"])


def run_flux(denoiser: Any, inputs: Tensors, **arguments: Any) -> torch.Tensor:
    """Call FLUX.1's transformer, or one that was made from it, on the latents' patches."""
    noisy, text = inputs["noisy"], inputs["text"]
    tokens = denoiser(
        hidden_states=as_tokens(noisy, Flux1.patch),
        timestep=inputs["timestep"] / 1000,
        encoder_hidden_states=text,
        img_ids=positions(noisy, Flux1.patch).float(),
        txt_ids=torch.zeros(text.shape[1], 3, device=text.device),
        **arguments,
    ).sample
    return as_latents(tokens, noisy, Flux1.patch)


FAMILY = Flux1
