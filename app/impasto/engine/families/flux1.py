"""FLUX.1."""

from typing import Any, ClassVar

import torch

from impasto.engine.families import clip
from impasto.engine.families.base import Family, TextParts, tokens_beyond
from impasto.engine.families.patches import as_latents, as_tokens, positions
from impasto.engine.tensors import Tensors
from impasto.models.folder import ModelFolder
from impasto.models.single_file.lineage import derivative_of
from impasto.settings.resolved import (
    ResolvedSettings,
)

_TOKENS = 512


class Flux1(Family):
    block_classes = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    adapted_layers = r"(single_)?transformer_blocks\.\d+\.(attn\..*|ff.*|proj_mlp|proj_out)"
    token_dimensions: ClassVar = {"hidden_states": 1, "image_rotary_emb": 0}
    carried = ("hidden_states", "encoder_hidden_states")
    patch = 2

    def __init__(self, model: ModelFolder, settings: ResolvedSettings) -> None:
        super().__init__(model, settings)
        # Neither schnell nor a de-distilled model has a guidance layer. Only the second needs CFG.
        self.has_distilled_guidance = bool(
            model.config("transformer").get("guidance_embeds")
            or derivative_of(model, settings.model.is_base)
        )

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        t5 = parts["text_encoder_2"]
        tokens = parts["tokenizer_2"](
            caption, padding="max_length", max_length=_TOKENS, truncation=True, return_tensors="pt"
        )
        summary = clip.encode_chunks(parts["tokenizer"], parts["text_encoder"], caption)
        return {
            "text": t5(tokens.input_ids.to(t5.device)).last_hidden_state[0],
            "pooled": summary.pooler_output[0],
        }

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.model.config("transformer")
        return {
            "text": (_TOKENS, config["joint_attention_dim"]),
            "pooled": (config["pooled_projection_dim"],),
        }

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        return tokens_beyond(_TOKENS, tokenizers["tokenizer_2"], caption)

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        noisy, timestep, text = inputs["noisy"], inputs["timestep"], inputs["text"]
        # Training at guidance 1 leaves the distilled guidance working.
        guidance = inputs.get("guidance", torch.ones_like(timestep))
        tokens: torch.Tensor = denoiser(
            hidden_states=as_tokens(noisy, self.patch),
            timestep=timestep / 1000,
            guidance=guidance if denoiser.config.guidance_embeds else None,
            encoder_hidden_states=text,
            pooled_projections=inputs["pooled"],
            img_ids=positions(noisy, self.patch).float(),
            txt_ids=torch.zeros(text.shape[1], 3, device=text.device),
        ).sample
        return as_latents(tokens, noisy, self.patch)


FAMILY = Flux1
