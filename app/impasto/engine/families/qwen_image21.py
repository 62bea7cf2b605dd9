"""Qwen-Image 2.1, which draws from text alone or edits from one or more pictures.

All tokens go through the same layers. The prompt, which is the text with any references set into
it, comes first and is modulated as at time 0. A token sees those before it, and its own picture.
"""

import itertools
from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from impasto.engine.adapters.layers import project
from impasto.engine.families.base import TextParts, pictures_in
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.lean import (
    Rope,
    add_gated,
    clip_fp16,
    key_mask,
    modulated_norm,
    rope_angles,
    rope_of,
    swiglu,
    use_forward,
)
from impasto.engine.families.qwen_text import CLOSING, SHORT_CAPTION, token_ids
from impasto.engine.families.sublayers import as_heads, modulation_rows
from impasto.engine.families.tokens import as_latents, as_tokens, attend, grid_points, grid_size
from impasto.engine.tensors import Tensors, as_bytes

# The model was trained on these very words. The denoiser sees only what follows them.
_SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_USER = "<|im_start|>user\n"
_LABEL = "<image{}><|vision_start|><|image_pad|><|vision_end|>"
# The published processor's limits on the pixels that the text encoder is shown.
_SHOWN_PIXELS = {"shortest_edge": 256**2, "longest_edge": 4096**2}


class _Section(NamedTuple):
    """The sizes of a stretch of text and of the picture after it. The last is the noisy one."""

    words: int
    rows: int
    columns: int


class _Span(NamedTuple):
    """Tokens that attend together, to all tokens up to their own last."""

    start: int
    end: int
    mask: Tensor | None = None


class QwenImage21(CausalVaeFamily):
    block_classes = ("QwenImage21TransformerBlock",)

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        return self.encode_instruction(parts, caption)

    def encode_instruction(self, parts: TextParts, caption: str, *sources: Tensor) -> Tensors:
        """Encode a whole caption, as the last layer's states before the encoder's final norm.

        The words before each picture are `lead_N`, and the rest are `text`. The pictures' own
        states are left out, since the denoiser has their latents in their place.
        """
        tokenizer, encoder = parts["processor"], parts["text_encoder"].model
        slot, shown = encoder.config.image_token_id, {}
        labels = " ".join(_LABEL.format(place + 1) for place in range(len(sources)))
        # An empty caption is a space, and the encoder would take this token for a picture.
        words = caption.replace("<|image_pad|>", " ") or " "
        ids = token_ids(tokenizer, _SYSTEM + _USER + labels + words + CLOSING)
        chat = torch.tensor(ids, device=encoder.device)
        if sources:
            vision = encoder.config.vision_config
            shown = dict(_picture_patches(sources, vision).to(encoder.device))
            repeats = torch.ones_like(chat)
            repeats[chat == slot] = shown["image_grid_thw"].prod(1) // vision.spatial_merge_size**2
            chat = chat.repeat_interleave(repeats)
            shown["mm_token_type_ids"] = (chat == slot).int()[None]
        with encoder.language_model.norm.register_forward_hook(lambda _, inputs, __: inputs[0]):
            states = encoder(chat[None], **shown, use_cache=False).last_hidden_state[0]
        start = len(token_ids(tokenizer, _SYSTEM))
        runs = itertools.groupby(ids[start:], lambda token: token == slot)
        lengths = [len([*run]) for is_picture, run in runs if not is_picture]
        *leads, text = (each.clone() for each in states[chat != slot][start:].split(lengths))
        return {"text": text} | {f"lead_{place}": lead for place, lead in enumerate(leads)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (SHORT_CAPTION, self.denoiser_config["context_in_dim"])}

    def encode_media(self, autoencoder: Any, pixels: Tensor) -> Tensor:
        """Encode pictures as opaque, since the VAE takes RGBA."""
        opaque = torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1)
        return super().encode_media(autoencoder, opaque)

    def decode_media(self, autoencoder: Any, latents: Tensor) -> Tensor:
        """Decode pictures, and lay them on white."""
        rgba = super().decode_media(autoencoder, latents).clamp(-1, 1)
        return torch.lerp(rgba.new_ones(()), rgba[:, :3], (rgba[:, 3:] + 1) / 2)

    def predict(self, denoiser: Any, inputs: Tensors) -> Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            use_forward(denoiser.transformer_blocks, _block)
        noisy, *references = pictures_in(inputs)
        pictures = [*references, noisy]
        texts = [*(inputs[f"lead_{place}"] for place in range(len(references))), inputs["text"]]
        tokens: Tensor = denoiser(
            hidden_states=torch.cat([as_tokens(each, self.patch) for each in pictures], dim=1),
            encoder_hidden_states=torch.cat(texts, dim=1),
            timestep=inputs["timestep"] / 1000,
            img_shapes=[
                _Section(text.shape[1], *grid_size(picture, self.patch))
                for text, picture in zip(texts, pictures, strict=True)
            ],
            encoder_hidden_states_mask=inputs.get("text_mask"),
        )[0]
        return as_latents(tokens, noisy, self.patch)


def _picture_patches(sources: Sequence[Tensor], vision: Any) -> Any:
    """Cut pictures into patches, with the part of the processor that needs no torchvision."""
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(
        patch_size=vision.patch_size,
        merge_size=vision.spatial_merge_size,
        size=dict(_SHOWN_PIXELS),
        image_mean=0.5,
        image_std=0.5,
    )
    pictures = [as_bytes(each[0, :, 0]).cpu().numpy() for each in sources]
    return processor(pictures, input_data_format="channels_first", return_tensors="pt")


def _forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: Sequence[_Section],
    encoder_hidden_states_mask: Tensor | None,
) -> tuple[Tensor]:
    """Run the model without the stock forward's reads from the device, and return the picture.

    The mask is for the last stretch of text, which alone can be padded.
    """
    sections, text_mask, device = img_shapes, encoder_hidden_states_mask, hidden_states.device
    texts = model.txt_in(encoder_hidden_states).split([each.words for each in sections], dim=1)
    pictures = model.img_in(hidden_states).split([s.rows * s.columns for s in sections], dim=1)
    *earlier, picture = itertools.chain(*zip(texts, pictures, strict=True))
    prompt = torch.cat(earlier, dim=1)
    # The last row is the prompt's.
    time = model.time_text_embed(pad(timestep, (0, 1)), picture)
    scale_1, gate_1, scale_2, gate_2 = modulation_rows(model.modulation(time), model.inner_dim)
    modulation = torch.stack([scale_1, gate_1.tanh(), scale_2, gate_2.tanh()])
    positions = _positions(sections, text_mask, device)
    angles = rope_angles(positions, model.pos_embed.axes_dim, model.pos_embed.theta)
    rope, spans = rope_of(angles, picture.dtype), _spans(sections, text_mask, device)
    for block in model.transformer_blocks:
        prompt, picture = block(prompt, picture, modulation, rope, spans)
    return (model.proj_out(model.norm_out(picture, time[:-1])),)


def _positions(
    sections: Sequence[_Section], text_mask: Tensor | None, device: torch.device
) -> Tensor:
    """Return `B or 1, tokens, 3`. Text counts on all axes, and a picture follows on the first."""
    parts, place = [], 0
    for words, rows, columns in sections:
        parts.append(torch.arange(place, place + words, device=device)[:, None].expand(-1, 3))
        place += words
        axes = [(place, place + 1), (-rows // 2, rows // 2), (-columns // 2, columns // 2)]
        parts.append(grid_points(axes, device))
        place += max(rows, columns)
    prompt, picture = torch.cat(parts[:-1])[None], parts[-1][None]
    if text_mask is not None:
        # diffusers counts the padding too, which would make a row depend on its batch.
        picture = picture - pad((~text_mask).sum(1)[:, None, None], (0, 2))
    return torch.cat([prompt.expand(len(picture), -1, -1), picture], dim=1)


def _spans(
    sections: Sequence[_Section], text_mask: Tensor | None, device: torch.device
) -> tuple[_Span, ...]:
    """Split attention into calls that need no large mask. The first is causal, and needs none."""
    spans, start = [], 0
    for words, rows, columns in sections:
        middle, count = start + words, rows * columns
        # Padding comes after the words, so causality hides it from them.
        causal = torch.ones(words, middle, dtype=torch.bool, device=device).tril(start)
        spans += [_Span(start, middle, causal if start else None), _Span(middle, middle + count)]
        start = middle + count
    text, picture = spans[-2:]
    mask = key_mask(text_mask, text.start, picture.end - picture.start)
    return *spans[:-1], picture._replace(mask=mask)


def _block(
    block: Any,
    prompt: Tensor,
    picture: Tensor,
    modulation: Tensor,
    rope: Rope,
    spans: Sequence[_Span],
) -> tuple[Tensor, Tensor]:
    """Run a block. Each half's modulation is its scale and its gate."""
    attn, mlp, eps = block.attn, block.img_mlp, block.img_norm1.eps
    streams: Sequence[Tensor] = prompt, picture
    projected = project(_normed(streams, modulation[0], eps), attn.to_q, attn.to_k, attn.to_v)
    query, key, value = as_heads(attn, projected, rope)
    mixed = [
        attend(
            query[:, start:end], key[:, :end], value[:, :end], attn_mask=mask, is_causal=not start
        )
        for start, end, mask in spans
    ]
    streams = _added(streams, modulation[1], attn.to_out[0](torch.cat(mixed, dim=1)))
    wide = swiglu(*project(_normed(streams, modulation[2], eps), mlp.gate_layer, mlp.proj))
    prompt, picture = _added(streams, modulation[3], mlp.out(wide))
    return clip_fp16(prompt), clip_fp16(picture)


def _normed(streams: Sequence[Tensor], scales: Tensor, eps: float) -> Tensor:
    """Modulate the prompt and the picture, and join them, so that each layer runs once."""
    pairs = zip(streams, (scales[-1:], scales[:-1]), strict=True)
    return torch.cat([modulated_norm(x, torch.zeros_like(s), s, eps) for x, s in pairs], dim=1)


def _added(streams: Sequence[Tensor], gates: Tensor, branch: Tensor) -> list[Tensor]:
    """Add to the prompt and to the picture its own part of a branch."""
    parts = branch.split([x.shape[1] for x in streams], dim=1)
    return [*map(add_gated, streams, (gates[-1:], gates[:-1]), parts)]


FAMILY = QwenImage21
