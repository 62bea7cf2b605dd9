"""FLUX.3 klein, which draws from text alone or edits from one or more pictures.

The text, the picture and its references are three streams of tokens. Each first passes through
blocks of its own, and then all go through the joint blocks. Only the picture is told the time.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from impasto.engine.adapters.layers import project
from impasto.engine.families.base import TextParts, pictures_in
from impasto.engine.families.flux2_vae import Flux2VaeFamily
from impasto.engine.families.lean import (
    Rope,
    add_gated,
    key_mask,
    modulated_norm,
    rope_angles,
    rope_of,
    rotated_heads,
    use_forward,
)
from impasto.engine.families.qwen_text import CLOSING, token_ids
from impasto.engine.families.sublayers import RmsNorm, modulation_rows, packed_swiglu
from impasto.engine.families.tokens import as_latents, as_tokens, attend, positions
from impasto.engine.tensors import Tensors

_OPENING = "<|im_start|>user\n"
_TEXT_LAYERS = range(4, 33, 4)
# A caption is padded to a multiple of this many tokens, and the denoiser attends to the padding.
_WINDOW = 80
# Where transformers 4, which the model was trained with, put every padding token.
_PADDING_POSITION = 1
# RoPE's distance between neighbouring tokens of a picture.
_SPACING = 0.5


class _Stream(NamedTuple):
    """Embedded tokens, with their positions and their activated time embedding."""

    tokens: Tensor
    ids: Tensor
    time: Tensor


class Flux3Klein(Flux2VaeFamily):
    block_classes = ("Flux3ModeTransformerBlock", "Flux3SingleTransformerBlock")

    def blocks(self, denoiser: nn.Module) -> list[nn.Module]:
        own = _own_blocks(denoiser).values()
        joint = denoiser.get_submodule("single_transformer_blocks")
        return [block for stack in (*own, joint) for block in stack.children()]

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        ids = token_ids(tokenizer, _OPENING + caption + CLOSING)[: self.caption_tokens]
        padded = ids + [tokenizer.pad_token_id] * (-len(ids) % _WINDOW)
        places = torch.arange(len(padded), device=encoder.device)[None]
        is_caption = places < len(ids)
        states = encoder(
            torch.tensor([padded], device=encoder.device),
            attention_mask=is_caption.long(),
            position_ids=places.where(is_caption, _PADDING_POSITION),
            output_hidden_states=True,
            use_cache=False,
        ).hidden_states
        return {"text": torch.cat([states[layer][0] for layer in _TEXT_LAYERS], dim=-1)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (_WINDOW, self.denoiser_config["joint_attention_dim"])}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        # The end of the template is lost before any of the caption is.
        return super().tokens_cut(tokenizers, _OPENING + caption)

    def predict(self, denoiser: Any, inputs: Tensors) -> Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            use_forward(self.blocks(denoiser), _block)
        (noisy, *references), text = pictures_in(inputs), inputs["text"]
        optional = {"text_mask": inputs["text_mask"]} if "text_mask" in inputs else {}
        if references:
            tokens = [as_tokens(each, self.patch) for each in references]
            optional["image_cond_hidden_states"] = torch.cat(tokens, dim=1)
            ids = [_positions(each, -number) for number, each in enumerate(references, 1)]
            optional["image_cond_ids"] = torch.cat(ids)
        output: Tensor = denoiser(
            hidden_states=as_tokens(noisy, self.patch),
            encoder_hidden_states=text,
            timestep=inputs["timestep"] / 1000,
            img_ids=_positions(noisy, 0),
            txt_ids=pad(torch.arange(text.shape[1], device=text.device)[:, None], (3, 0)),
            **optional,
        )[0]
        return as_latents(output, noisy, self.patch)


def _positions(latents: Tensor, place: int) -> Tensor:
    """Return each token's position: 0, its row and column, and `place` on the text's axis."""
    return pad(positions(latents, 1) * _SPACING, (0, 1), value=place)


def _own_blocks(model: Any) -> dict[str, nn.ModuleList]:
    """Return each stream's blocks, in running order.

    The references' are first, so that block swap meets no gap in a run that has none.
    """
    pictures = model.mode_blocks
    return {
        "image_cond": pictures["image_cond"],
        "txt": model.txt_mode_blocks,
        "image": pictures["image"],
    }


def _forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_ids: Tensor,
    txt_ids: Tensor,
    image_cond_hidden_states: Tensor | None = None,
    image_cond_ids: Tensor | None = None,
    text_mask: Tensor | None = None,
) -> tuple[Tensor]:
    """Stand in for diffusers' forward, with its arguments. It modulates by stream, not by token."""
    dtype, streams = hidden_states.dtype, {}
    time, no_time = (
        model.timestep_embedder(model.time_proj(each).to(dtype))
        for each in (timestep.to(dtype) * 1000, torch.zeros_like(timestep))
    )
    if image_cond_hidden_states is not None and image_cond_ids is not None:
        references = model.x_embedders["image_cond"](image_cond_hidden_states)
        streams["image_cond"] = _Stream(references, image_cond_ids, silu(no_time))
    streams["txt"] = _Stream(model.context_embedder(encoder_hidden_states), txt_ids, silu(no_time))
    streams["image"] = _Stream(model.x_embedders["image"](hidden_states), img_ids, silu(time))

    for name, stream in streams.items():
        mask = key_mask(text_mask, 0, 0) if name == "txt" else None
        blocks, modulations = _own_blocks(model)[name], model.early_stream_modulations
        (tokens,) = _run(model, blocks, modulations, {name: stream}, mask)
        streams[name] = stream._replace(tokens=tokens)
    before_text = 0 if image_cond_ids is None else len(image_cond_ids)
    mask = key_mask(text_mask, before_text, len(img_ids))
    blocks, modulations = model.single_transformer_blocks, model.single_stream_modulations
    *_, picture = _run(model, blocks, modulations, streams, mask)
    return (model.proj_out(model.norm_out(picture, time[:, None])),)


def _run(
    model: Any,
    blocks: nn.ModuleList,
    modulations: nn.ModuleDict,
    streams: dict[str, _Stream],
    mask: Tensor | None,
) -> Sequence[Tensor]:
    """Run streams together through a stack of blocks, which all take the same modulation."""
    modulation = torch.cat([modulations[name](each.time) for name, each in streams.items()], dim=1)
    ids = torch.cat([each.ids.float() for each in streams.values()])
    angles = rope_angles(ids[None], model.pos_embed.axes_dim, model.pos_embed.theta)
    tokens = [each.tokens for each in streams.values()]
    rope = rope_of(angles, tokens[0].dtype)
    for block in blocks:
        tokens = block(modulation, rope, mask, *tokens)
    return tokens


def _block(
    block: Any, modulation: Tensor, rope: Rope, mask: Tensor | None, *streams: Tensor
) -> tuple[Tensor, ...]:
    """Run attention and the MLP side by side. Each stream has its own shift, scale and gate."""
    attn, rows = block.attn, modulation_rows(modulation, streams[0].shape[-1])
    normed = [
        modulated_norm(x, shift, scale, block.norm.eps)
        for x, shift, scale in zip(streams, rows[0::3], rows[1::3], strict=True)
    ]
    joined = torch.cat(normed, dim=1) if len(normed) > 1 else normed[0]
    query, key, value, wide = project(joined, attn.to_q, attn.to_k, attn.to_v, block.ff.linear_in)
    query, key = (
        # diffusers keeps these weights in fp32.
        rotated_heads(each, RmsNorm(norm.weight.to(each.dtype), norm.eps), rope)
        for each, norm in ((query, attn.norm_q), (key, attn.norm_k))
    )
    attended = attn.to_out[0](attend(query, key, value.reshape(key.shape), attn_mask=mask))
    branch = attended + block.ff.linear_out(packed_swiglu(wide))
    branches = branch.split([x.shape[1] for x in streams], dim=1)
    return tuple(map(add_gated, streams, rows[2::3], branches))


FAMILY = Flux3Klein
