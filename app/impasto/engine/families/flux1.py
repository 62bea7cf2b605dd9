"""FLUX.1, and Kontext, which also sees the picture before an edit."""

from functools import cached_property
from types import MethodType
from typing import Any

import torch

from impasto.engine.families import clip
from impasto.engine.families.base import Family, TextParts
from impasto.engine.families.flux_blocks import make_blocks_lean, run_blocks
from impasto.engine.families.tokens import as_latents, as_tokens, positions
from impasto.engine.tensors import Tensors
from impasto.models.single_file.lineage import derivative_of


class Flux1(Family):
    block_classes = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    patch = 2
    least_tokens = 256
    caption_tokenizer = "tokenizer_2"

    @cached_property
    def has_distilled_guidance(self) -> bool:
        # schnell and de-distilled models both lack a guidance layer, but only the latter need CFG.
        has_layer = self.denoiser_config.get("guidance_embeds")
        return bool(has_layer or derivative_of(self.model, self.settings.model.is_base))

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        t5, tokenizer = parts["text_encoder_2"], parts["tokenizer_2"]
        tokens = self.padded_ids(tokenizer, caption, t5.device)
        summary = clip.encode(parts, caption, self.caption_tokens)
        return {"text": t5(tokens).last_hidden_state[0], "pooled": summary.pooler_output[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.denoiser_config
        return {
            "text": (self.padded_tokens, config["joint_attention_dim"]),
            "pooled": (config["pooled_projection_dim"],),
        }

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            make_blocks_lean(denoiser)
        in_training = torch.full_like(inputs["timestep"], self.settings.train.guidance)
        given = inputs.get("guidance", in_training)
        guidance = given if denoiser.config.guidance_embeds else None
        return run_flux(denoiser, inputs, guidance=guidance, pooled_projections=inputs["pooled"])


def run_flux(denoiser: Any, inputs: Tensors, **arguments: Any) -> torch.Tensor:
    """Call FLUX.1's transformer, or one that was made from it, on the latents' patches."""
    noisy, text = inputs["noisy"], inputs["text"]
    if "text_mask" in inputs:
        arguments["attention_mask"] = inputs["text_mask"]
    patches, ids = as_tokens(noisy, Flux1.patch), positions(noisy, Flux1.patch)
    count = len(ids)
    if (before := inputs.get("before")) is not None:
        patches = torch.cat([patches, as_tokens(before, Flux1.patch)], dim=1)
        ids = torch.cat([ids, positions(before, Flux1.patch, place=1)])
    (tokens,) = denoiser(
        hidden_states=patches,
        timestep=inputs["timestep"] / 1000,
        encoder_hidden_states=text,
        img_ids=ids.float(),
        txt_ids=torch.zeros(text.shape[1], 3, device=text.device),
        **arguments,
    )
    return as_latents(tokens[:, :count], noisy, Flux1.patch)


def _forward(
    model: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    timestep: torch.Tensor,
    img_ids: torch.Tensor,
    txt_ids: torch.Tensor,
    pooled_projections: torch.Tensor,
    guidance: torch.Tensor | None,
    attention_mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor]:
    """Stand in for diffusers' forward, with its arguments."""
    scalars = [timestep] if guidance is None else [timestep, guidance]
    scalars = [each.to(hidden_states.dtype) * 1000 for each in scalars]
    time = model.time_text_embed(*scalars, pooled_projections)
    ids = torch.cat([txt_ids, img_ids])
    tokens = run_blocks(
        model, hidden_states, encoder_hidden_states, ids, attention_mask, lambda _: time
    )
    return (model.proj_out(model.norm_out(tokens, time)),)


FAMILY = Flux1
