"""Qwen-Image and Qwen-Image-Edit."""

import functools
import re
from typing import Any, ClassVar

import torch
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_flux import FluxPosEmbed
from torch import nn
from torch.nn.functional import normalize, pad, pixel_shuffle, pixel_unshuffle

from impasto.engine.families.base import TextParts
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.qwen_text import (
    CAPTION_OPENING,
    CLOSING,
    EDIT_OPENING,
    SHORT_CAPTION,
    token_ids,
)
from impasto.engine.families.tokens import as_latents, as_tokens, attend, grid_points, grid_size
from impasto.engine.tensors import Tensors, as_bytes

# The published processor's limit on the pixels that the text encoder is shown.
_MOST_PIXELS = 3584**2


class QwenImage(CausalVaeFamily):
    block_classes = ("QwenImageTransformerBlock",)
    token_dimensions: ClassVar = {
        "hidden_states": 1,
        "encoder_hidden_states": 1,
        "encoder_hidden_states_mask": 1,
        "image_rotary_emb": 0,
    }
    patch = 2

    def adapter_targets(self, denoiser: nn.Module) -> list[str]:
        # Nothing reads the text that leaves the last block, so these layers would never learn.
        last = len(self.blocks(denoiser)) - 1
        idle = rf"transformer_blocks\.{last}\.(attn\.add_q_proj|attn\.to_add_out|txt_mlp)"
        return [name for name in super().adapter_targets(denoiser) if not re.match(idle, name)]

    def is_worth_compiling(self, block: Any) -> bool:
        # The last block lacks some adapters, so it would cost a compilation of its own.
        return type(block.attn.add_q_proj) is type(block.attn.add_k_proj)

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        start = len(token_ids(tokenizer, CAPTION_OPENING))
        ids = token_ids(tokenizer, CAPTION_OPENING + caption + CLOSING)[
            : start + self.caption_tokens
        ]
        states = encoder.model(torch.tensor([ids], device=encoder.device), use_cache=False)
        return {"text": states.last_hidden_state[0, start:]}

    def encode_instruction(self, parts: TextParts, caption: str, source: torch.Tensor) -> Tensors:
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        config, opening = encoder.config, token_ids(tokenizer, EDIT_OPENING)
        picture = _picture_patches(source, config.vision_config).to(encoder.device)
        count = len(picture["pixel_values"]) // config.vision_config.spatial_merge_size**2
        slots = [config.image_token_id] * count
        # The encoder would count this token as one more image slot.
        words = token_ids(tokenizer, caption.replace("<|image_pad|>", " ") + CLOSING)
        chat = [*opening, config.vision_start_token_id, *slots, config.vision_end_token_id, *words]
        ids = torch.tensor([chat], device=encoder.device)
        # Without the types, transformers 5 numbers the slots in a row, not on the picture's grid.
        types = (ids == config.image_token_id).int()
        states = encoder.model(ids, **picture, mm_token_type_ids=types, use_cache=False)
        return {"text": states.last_hidden_state[0, len(opening) :]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        tokens = SHORT_CAPTION
        if self.model.spec.source:
            vision = self.model.config("text_encoder")["vision_config"]
            slot = vision["patch_size"] * vision["spatial_merge_size"]
            tokens += round((self.settings.data.resolution or 1024) / slot) ** 2
        return {"text": (tokens, self.denoiser_config["joint_attention_dim"])}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        return 0 if self.model.spec.source else super().tokens_cut(tokenizers, caption)

    def source_shapes(self, width: int, height: int, frames: int) -> dict[str, tuple[int, ...]]:
        return {"before": self.latent_shape(width, height)} if self.model.spec.source else {}

    def guide(self, prompted: torch.Tensor, plain: torch.Tensor, scale: float) -> torch.Tensor:
        """Apply CFG, then rescale each token to the norm of the conditional prediction's."""

        def tokens(latent: torch.Tensor) -> torch.Tensor:
            return pixel_unshuffle(latent[:, 0], self.patch)

        turned = normalize(tokens(super().guide(prompted, plain, scale)), dim=0)
        return pixel_shuffle(turned * tokens(prompted).norm(dim=0), self.patch).unsqueeze(1)

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        if not isinstance(denoiser.transformer_blocks[0].attn.processor, _JointAttention):
            denoiser.forward = functools.partial(_forward, denoiser)
            denoiser.set_attn_processor(_JointAttention())
        noisy = inputs["noisy"]
        pictures = [noisy, inputs["before"]] if self.model.spec.source else [noisy]
        rows, columns = grid_size(noisy, self.patch)
        tokens: torch.Tensor = denoiser(
            hidden_states=torch.cat([as_tokens(each, self.patch) for each in pictures], dim=1),
            timestep=inputs["timestep"] / 1000,
            encoder_hidden_states=inputs["text"],
            img_shapes=(len(pictures), rows, columns),
            encoder_hidden_states_mask=inputs.get("text_mask"),
        )[0]
        return as_latents(tokens[:, : rows * columns], noisy, self.patch)


def _picture_patches(source: torch.Tensor, vision: Any) -> Any:
    """Cut a picture into patches, with the part of the processor that needs no torchvision."""
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(
        patch_size=vision.patch_size, merge_size=vision.spatial_merge_size, max_pixels=_MOST_PIXELS
    )
    picture = as_bytes(source[0, :, 0]).cpu().numpy()
    return processor(picture, input_data_format="channels_first", return_tensors="pt")


def _forward(
    model: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    encoder_hidden_states_mask: torch.Tensor | None,
    timestep: torch.Tensor,
    img_shapes: tuple[int, int, int],
) -> tuple[torch.Tensor]:
    """Run the model without the stock forward's copy from the CPU and its rounded timestep."""
    picture, text = model.img_in(hidden_states), model.txt_in(model.txt_norm(encoder_hidden_states))
    time = model.time_text_embed(timestep, picture)
    rotate = FluxPosEmbed(model.pos_embed.theta, model.pos_embed.axes_dim)
    rope = rotate(_positions(text.shape[1], *img_shapes, text.device))
    for block in model.transformer_blocks:
        text, picture = block(picture, text, encoder_hidden_states_mask, time, rope)
    return (model.proj_out(model.norm_out(picture, time)),)


def _positions(
    words: int, pictures: int, rows: int, columns: int, device: torch.device
) -> torch.Tensor:
    """Return RoPE positions: images stacked and centred on 0, and text from their edge onwards."""
    spans = [(0, pictures), (-rows // 2, rows // 2), (-columns // 2, columns // 2)]
    text = torch.arange(words, device=device) + max(rows, columns) // 2
    return torch.cat([text[:, None].expand(-1, 3), grid_points(spans, device)])


class _JointAttention:
    """An attention processor with real-valued RoPE: torch.compile cannot fuse complex numbers."""

    def __call__(
        self,
        attn: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_hidden_states_mask: torch.Tensor | None,
        attention_mask: torch.Tensor | None,
        image_rotary_emb: tuple[torch.Tensor, torch.Tensor],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        def heads(tokens: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(tokens, -1, (attn.heads, -1))

        def rotated(*parts: torch.Tensor) -> Any:
            return apply_rotary_emb(torch.cat(parts, dim=1), image_rotary_emb, sequence_dim=1)

        text, picture = encoder_hidden_states, hidden_states
        query = rotated(
            attn.norm_added_q(heads(attn.add_q_proj(text))), attn.norm_q(heads(attn.to_q(picture)))
        )
        key = rotated(
            attn.norm_added_k(heads(attn.add_k_proj(text))), attn.norm_k(heads(attn.to_k(picture)))
        )
        value = heads(torch.cat([attn.add_v_proj(text), attn.to_v(picture)], dim=1))
        if (words := encoder_hidden_states_mask) is not None:
            attention_mask = pad(words, (0, picture.shape[1]), value=True)[:, None, None]
        mixed, length = attend(query, key, value, attn_mask=attention_mask), text.shape[1]
        text, picture = mixed[:, :length].contiguous(), mixed[:, length:].contiguous()
        return attn.to_out[0](picture), attn.to_add_out(text)


FAMILY = QwenImage
