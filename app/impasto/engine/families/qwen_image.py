"""Qwen-Image and Qwen-Image-Edit, with its versions 2509 and 2511."""

import math
import re
from collections.abc import Sequence
from types import MethodType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn
from torch.nn.functional import normalize, pixel_shuffle, pixel_unshuffle

from impasto.engine.families.base import TextParts, pictures_in
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.lean import (
    Rope,
    clip_fp16,
    key_mask,
    rope_angles,
    rope_of,
    use_forward,
)
from impasto.engine.families.qwen_text import (
    CAPTION_OPENING,
    CLOSING,
    EDIT_OPENING,
    SHORT_CAPTION,
    token_ids,
)
from impasto.engine.families.sublayers import (
    JoinedStreams,
    Stream,
    double_stream,
    feed_forward,
    finish_stream,
    joint_attention,
    modulation_rows,
)
from impasto.engine.families.tokens import as_latents, as_tokens, grid_points, grid_size
from impasto.engine.tensors import Tensors, as_bytes

# The published processor's limit on the pixels that the text encoder is shown.
_MOST_PIXELS = 3584**2
# From 2509 on, it is shown each picture at the area of a square of this side.
_THUMBNAIL_SIDE = 384


class QwenImage(CausalVaeFamily):
    block_classes = ("QwenImageTransformerBlock",)
    patch = 2

    def adapter_targets(self, denoiser: nn.Module) -> list[str]:
        # Nothing reads the text that leaves the last block, so these layers would never learn.
        last = len(self.blocks(denoiser)) - 1
        idle = rf"transformer_blocks\.{last}\.(attn\.add_q_proj|attn\.to_add_out|txt_mlp)"
        return [name for name in super().adapter_targets(denoiser) if not re.match(idle, name)]

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        start = len(token_ids(tokenizer, CAPTION_OPENING))
        ids = token_ids(tokenizer, CAPTION_OPENING + caption + CLOSING)[
            : start + self.caption_tokens
        ]
        states = encoder.model(torch.tensor([ids], device=encoder.device), use_cache=False)
        return {"text": states.last_hidden_state[0, start:]}

    def encode_instruction(self, parts: TextParts, caption: str, *sources: torch.Tensor) -> Tensors:
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        config, opening = encoder.config, token_ids(tokenizer, EDIT_OPENING)
        pictures = [Image.fromarray(_as_array(each)) for each in sources]
        pictures = list(map(_as_thumbnail, pictures)) if self._takes_several else pictures
        patches, chat = _picture_patches(pictures, config.vision_config), [*opening]
        for number, grid in enumerate(patches["image_grid_thw"].tolist(), start=1):
            count = math.prod(grid) // config.vision_config.spatial_merge_size**2
            chat += token_ids(tokenizer, f"Picture {number}: ") if self._takes_several else []
            slots = [config.image_token_id] * count
            chat += [config.vision_start_token_id, *slots, config.vision_end_token_id]
        # The encoder would count this token as one more image slot.
        chat += token_ids(tokenizer, caption.replace("<|image_pad|>", " ") + CLOSING)
        ids, patches = torch.tensor([chat], device=encoder.device), patches.to(encoder.device)
        # Without the types, transformers 5 numbers the slots in a row, not on the picture's grid.
        types = (ids == config.image_token_id).int()
        states = encoder.model(ids, **patches, mm_token_type_ids=types, use_cache=False)
        return {"text": states.last_hidden_state[0, len(opening) :]}

    @property
    def _takes_several(self) -> bool:
        """Whether it is 2509 or later, whose text encoder sees small, numbered pictures."""
        return bool(self.model.spec.source and self.model.spec.source.takes_several)

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        tokens = SHORT_CAPTION
        if self.model.spec.source:
            vision = self.model.config("text_encoder")["vision_config"]
            slot = vision["patch_size"] * vision["spatial_merge_size"]
            side = _THUMBNAIL_SIDE if self._takes_several else self.settings.data.resolution
            tokens += round((side or 1024) / slot) ** 2
        return {"text": (tokens, self.denoiser_config["joint_attention_dim"])}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        return 0 if self.model.spec.source else super().tokens_cut(tokenizers, caption)

    def guide(self, prompted: torch.Tensor, plain: torch.Tensor, scale: float) -> torch.Tensor:
        """Apply CFG, then rescale each token to the norm of the conditional prediction's."""

        def tokens(latent: torch.Tensor) -> torch.Tensor:
            return pixel_unshuffle(latent[:, 0], self.patch)

        turned = normalize(tokens(super().guide(prompted, plain, scale)), dim=0)
        return pixel_shuffle(turned * tokens(prompted).norm(dim=0), self.patch).unsqueeze(1)

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            block = _block_with_clean_sources if denoiser.zero_cond_t else _block
            use_forward(denoiser.transformer_blocks, block)
        pictures = pictures_in(inputs)
        grids = tuple(grid_size(each, self.patch) for each in pictures)
        tokens: torch.Tensor = denoiser(
            hidden_states=torch.cat([as_tokens(each, self.patch) for each in pictures], dim=1),
            timestep=inputs["timestep"] / 1000,
            encoder_hidden_states=inputs["text"],
            img_shapes=grids,
            encoder_hidden_states_mask=inputs.get("text_mask"),
        )[0]
        return as_latents(tokens[:, : math.prod(grids[0])], pictures[0], self.patch)


def _as_array(source: torch.Tensor) -> NDArray[np.uint8]:
    return as_bytes(source[0, :, 0]).permute(1, 2, 0).cpu().numpy()


def _as_thumbnail(picture: Image.Image) -> Image.Image:
    """Scale a picture to the thumbnails' area, with sides in 32s, as the stock pipeline does."""
    scale = _THUMBNAIL_SIDE / math.sqrt(picture.width * picture.height)
    width, height = (max(1, round(side * scale / 32)) * 32 for side in picture.size)
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def _picture_patches(pictures: list[Image.Image], vision: Any) -> Any:
    """Cut pictures into patches, with the part of the processor that needs no torchvision."""
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(
        patch_size=vision.patch_size, merge_size=vision.spatial_merge_size, max_pixels=_MOST_PIXELS
    )
    return processor(pictures, return_tensors="pt")


def _forward(
    model: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    encoder_hidden_states_mask: torch.Tensor | None,
    timestep: torch.Tensor,
    img_shapes: Sequence[tuple[int, int]],
) -> tuple[torch.Tensor]:
    """Run the model without the stock forward's copy from the CPU and its rounded timestep."""
    picture, text = model.img_in(hidden_states), model.txt_in(model.txt_norm(encoder_hidden_states))
    time = times = model.time_text_embed(timestep, picture)
    positions = _positions(text.shape[1], img_shapes, text.device)[None]
    angles = rope_angles(positions, model.pos_embed.axes_dim, model.pos_embed.theta)
    rope = rope_of(angles, text.dtype)
    mask = key_mask(encoder_hidden_states_mask, 0, picture.shape[1])
    pictures = [picture]
    if model.zero_cond_t:
        times = torch.cat([time, model.time_text_embed(timestep * 0, picture)])
        pictures = picture.tensor_split([math.prod(img_shapes[0])], dim=1)
    del picture
    for block in model.transformer_blocks:
        text, *pictures = block(text, *pictures, times, rope, mask)
    return (model.proj_out(model.norm_out(pictures[0], time)),)


def _positions(words: int, grids: Sequence[tuple[int, int]], device: torch.device) -> torch.Tensor:
    """Return RoPE positions: images stacked and centred on 0, and text from their edge onwards."""
    pictures = [
        grid_points([(place, place + 1), *((-side // 2, side // 2) for side in grid)], device)
        for place, grid in enumerate(grids)
    ]
    text = torch.arange(words, device=device) + max(map(max, grids)) // 2
    return torch.cat([text[:, None].expand(-1, 3), *pictures])


def _block(
    block: Any,
    text: torch.Tensor,
    picture: torch.Tensor,
    time: torch.Tensor,
    rope: Rope,
    mask: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    streams = (
        Stream(text, modulation_rows(block.txt_mod(time), block.dim), block.txt_mlp),
        Stream(picture, modulation_rows(block.img_mod(time), block.dim), block.img_mlp),
    )
    text, picture = double_stream(block.attn, *streams, block.img_norm1.eps, rope, mask)
    return clip_fp16(text), clip_fp16(picture)


def _block_with_clean_sources(
    block: Any,
    text: torch.Tensor,
    picture: torch.Tensor,
    sources: torch.Tensor,
    times: torch.Tensor,
    rope: Rope,
    mask: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    """Run 2511's block. `times` holds each row's time, and then time 0, which its sources get."""
    attn, eps, layers = block.attn, block.img_norm1.eps, block.img_mlp
    of_text = modulation_rows(block.txt_mod(times[: len(text)]), block.dim)
    now, clean = (modulation_rows(each, block.dim) for each in block.img_mod(times).chunk(2))
    words = Stream(text, of_text, block.txt_mlp)
    pictures = JoinedStreams([Stream(picture, now, layers), Stream(sources, clean, layers)])
    to_text, to_pictures = joint_attention(attn, words, pictures, eps, rope, mask)
    text = finish_stream(words, attn.to_add_out(to_text), eps)
    pictures = pictures.plus_gated(2, attn.to_out[0](to_pictures))
    pictures = pictures.plus_gated(5, feed_forward(layers, pictures.normed(3, eps)))
    return clip_fp16(text), *(clip_fp16(each.tokens) for each in pictures.parts)


FAMILY = QwenImage
