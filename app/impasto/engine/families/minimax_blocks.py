"""The lean forward of MiniMax's transformers, whose text, sound and video are one sequence."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from impasto.engine.adapters.layers import project
from impasto.engine.device.fusion import fusable
from impasto.engine.families.lean import (
    add_gated,
    key_mask,
    rope_angles,
    scaled_rms_norm,
    swiglu,
    use_forward,
)
from impasto.engine.families.sublayers import as_heads, modulation_rows
from impasto.engine.families.tokens import attend

# RoPE's unit of time is one row of sound: 40 to a second, which has 24 frames.
SOUND_PER_FRAME = 40 / 24
# RoPE's length for the side of a square picture, whatever its size.
_SIDE = 32
# A block's modulation has a part for each kind of token, in this order.
_VIDEO, _TEXT, _SOUND = range(3)


def use_lean_blocks(model: Any) -> None:
    use_forward(model.token_refiner.refiner_blocks, _refiner_block)
    use_forward(model.transformer_blocks, _block)


def video_features(
    model: Any,
    video: Tensor,
    sound: Tensor | None,
    text: Tensor,
    times: Tensor,
    text_mask: Tensor | None,
) -> Tensor:
    """Return in fp32 what the output layer takes, for `B, frames, rows, columns, patch` of video.

    `times` has a column for the video, and one for any sound.
    """
    dtype, config = video.dtype, model.config
    places = _positions(text, text_mask, 0 if sound is None else sound.shape[1], video)
    angles = rope_angles(places, [2 * config.rope_freq_dim] * 3, config.rope_theta)[:, :, None]
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    time = _embed_times(model, times, dtype)

    text = model.context_embedder(text)
    for block in model.token_refiner.refiner_blocks:
        text = block(text, key_mask(text_mask, 0, 0))
    # diffusers keeps the first and last layers of the sound and the video in fp32.
    streams = (
        _normed(model.token_refiner.final_norm, text),
        *([] if sound is None else [model.audio_proj_in(sound).to(dtype)]),
        model.proj_in(video.flatten(1, 3).float()).to(dtype),
    )
    mask = key_mask(text_mask, 0, places.shape[1] - text.shape[1])
    for block in model.transformer_blocks:
        streams = block(time, cos, sin, mask, *streams)
    shift, scale = modulation_rows(model.norm_out.linear(time[:, 0]).to(dtype), config.hidden_size)
    return _normed(model.norm_out.norm, streams[-1], shift, scale).float()


def _positions(text: Tensor, text_mask: Tensor | None, sound_rows: int, video: Tensor) -> Tensor:
    """Return each token's time, row and column. The text ends where the sound and video begin."""

    def count(length: int) -> Tensor:
        return torch.arange(length, dtype=torch.float32, device=video.device)

    def grid(*axes: Tensor) -> Tensor:
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)

    (batch, length), (frames, *sides) = text.shape[:2], video.shape[1:4]
    words = count(length) - (length if text_mask is None else text_mask.sum(1, keepdim=True))
    spacing = _SIDE / math.sqrt(math.prod(sides))
    rows, columns = ((count(side) - side / 2) * spacing + _SIDE / 2 for side in sides)
    # Of every five latent frames, the first holds one frame and the others four each.
    starts = 4 * count(frames) - 3 * ((count(frames) + 4) // 5)
    # The left and the right channel lie at the picture's two edges.
    edges = torch.stack([columns[0], columns[-1]])
    heard = grid(count(sound_rows // 2), count(1), edges).transpose(0, 2)
    seen = grid(starts * SOUND_PER_FRAME, rows, columns)
    parts = functional.pad(words[..., None], (0, 2)), heard.flatten(0, 2), seen.flatten(0, 2)
    return torch.cat([part.expand(batch, -1, -1) for part in parts], dim=1)


def _embed_times(model: Any, times: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what the modulation layers take. A pruned model looks it up, and stays in fp32."""
    if hasattr(model, "time_embedder"):
        embedded = model.time_embedder(model.time_proj(times.flatten()))
        return functional.silu(embedded).to(dtype).view(*times.shape, -1)
    table: Tensor = model.adaln_t_table
    place = times * (len(table) - 1)
    below = place.long().clamp(0, len(table) - 2)
    return torch.lerp(table[below], table[below + 1], (place - below)[..., None])


def _refiner_block(block: Any, x: Tensor, mask: Tensor | None) -> Tensor:
    attn = block.attn
    projected = project(_normed(block.norm1, x), attn.to_q, attn.to_k, attn.to_v)
    attended: Tensor = attn.to_out[0](attend(*as_heads(attn, projected, None), attn_mask=mask))
    x = x + attended
    return x + _feed_forward(block.ff.net, _normed(block.norm2, x))


def _block(
    block: Any, time: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, *streams: Tensor
) -> tuple[Tensor, ...]:
    """Run the text, any sound and the video together, each with its own modulation."""
    attn, width = block.attn, streams[0].shape[-1]
    table = block.adaln_proj.linear(time).to(streams[0].dtype).unflatten(-1, (3, -1))
    # The text is told the video's time.
    heard = [table[:, 1, _SOUND]] if len(streams) == 3 else []
    own = table[:, 0, _TEXT], *heard, table[:, 0, _VIDEO]
    rows = list(zip(*(modulation_rows(each, width) for each in own), strict=True))

    def joined(norm: Any, shifts: Sequence[Tensor], scales: Sequence[Tensor]) -> Tensor:
        parts = zip(streams, shifts, scales, strict=True)
        return torch.cat([_normed(norm, *each) for each in parts], dim=1)

    def added(gates: Sequence[Tensor], branch: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(add_gated, streams, gates, branch.split([x.shape[1] for x in streams], 1)))

    projected = project(joined(block.norm1, *rows[:2]), attn.to_q, attn.to_k, attn.to_v)
    query, key, value = as_heads(attn, projected, None)
    attended = attend(_rotate(query, cos, sin), _rotate(key, cos, sin), value, attn_mask=mask)
    streams = added(rows[2], attn.to_out[0](attended))
    return added(rows[5], _feed_forward(block.ff.net, joined(block.norm2, *rows[3:5])))


def _normed(
    norm: Any, x: Tensor, shift: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    if shift is None or scale is None:
        return scaled_rms_norm(x, norm.weight, norm.eps)
    return scaled_rms_norm(x, norm.weight * (1 + scale), norm.eps) + shift


def _feed_forward(layers: Any, x: Tensor) -> Tensor:
    output: Tensor = layers[2](_swiglu_gate_last(layers[0].proj(x)))
    return output


@fusable
def _swiglu_gate_last(both: Tensor) -> Tensor:
    x, gate = both.chunk(2, dim=-1)
    return swiglu(gate, x)


@fusable
def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to a head's first channels, whose two halves are partners."""
    pairs = cos.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
