"""The attention and feed-forward halves that several families' lean blocks share.

A half's modulation is its shift, scale and gate. In joint attention the text's tokens come first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from impasto.engine.adapters.layers import project
from impasto.engine.device.fusion import fusable
from impasto.engine.families.lean import (
    Rope,
    add_gated,
    gelu,
    modulated_norm,
    rotated_heads,
    scaled_rms_norm,
    swiglu,
)
from impasto.engine.families.tokens import attend


class RmsNorm(NamedTuple):
    """What `rotated_heads` reads of a norm, for a weight that is not a layer's own."""

    weight: Tensor
    eps: float


class Stream(NamedTuple):
    """The text or the picture in a double-stream block, with attention's modulation first."""

    tokens: Tensor
    modulation: Sequence[Tensor]
    feed_forward: Any

    def normed(self, row: int, eps: float) -> Tensor:
        """Normalise the tokens, with the shift in this row of the modulation and the next scale."""
        return modulated_norm(self.tokens, self.modulation[row], self.modulation[row + 1], eps)


class JoinedStreams(NamedTuple):
    """Streams that differ only in their modulation, and so go through each layer together."""

    parts: Sequence[Stream]

    def normed(self, row: int, eps: float) -> Tensor:
        return torch.cat([each.normed(row, eps) for each in self.parts], dim=1)

    def plus_gated(self, row: int, change: Tensor) -> "JoinedStreams":
        changes = change.split([each.tokens.shape[1] for each in self.parts], dim=1)
        return JoinedStreams(
            [
                each._replace(tokens=add_gated(each.tokens, each.modulation[row], own))
                for each, own in zip(self.parts, changes, strict=True)
            ]
        )


def modulation_rows(joined: Tensor, width: int) -> Sequence[Tensor]:
    """Split `B, ...` into modulations of `B, 1, width`."""
    return joined.reshape(len(joined), -1, 1, width).unbind(1)


def as_heads(
    attn: Any, projected: Sequence[Tensor], rope: Rope | None, is_added: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Split queries, keys and values into heads, with the norms of `attn` or its added ones."""
    norms = (attn.norm_added_q, attn.norm_added_k) if is_added else (attn.norm_q, attn.norm_k)
    query, key = (
        rotated_heads(x, norm, rope) if rope else _normed_heads(x, norm, attn.heads)
        for x, norm in zip(projected[:2], norms, strict=True)
    )
    return query, key, projected[2].reshape(key.shape)


def self_attention(attn: Any, x: Tensor, rope: Rope | None) -> Tensor:
    projected = project(x, attn.to_q, attn.to_k, attn.to_v)
    output: Tensor = attn.to_out[0](attend(*as_heads(attn, projected, rope)))
    return output


def joint_attention(
    attn: Any,
    text: Stream,
    picture: Stream | JoinedStreams,
    eps: float,
    rope: Rope | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return what the text and the picture each attend to, before their output layers."""
    length = text.tokens.shape[1]
    projected = project(text.normed(0, eps), attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
    first = as_heads(attn, projected, rope and rope.of(slice(length)), is_added=True)
    normed = picture.normed(0, eps)
    projected = project(normed, attn.to_q, attn.to_k, attn.to_v)
    second = as_heads(attn, projected, rope and rope.of(slice(length, None)))
    joined = (torch.cat(pair, dim=1) for pair in zip(first, second, strict=True))
    to_text, to_picture = attend(*joined, attn_mask=mask).split([length, normed.shape[1]], dim=1)
    return to_text, to_picture


def double_stream(
    attn: Any, text: Stream, picture: Stream, eps: float, rope: Rope, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run a whole double-stream block, and return the text's tokens and the picture's."""
    to_text, to_picture = joint_attention(attn, text, picture, eps, rope, mask)
    return (
        finish_stream(text, attn.to_add_out(to_text), eps),
        finish_stream(picture, attn.to_out[0](to_picture), eps),
    )


def finish_stream(stream: Stream, attended: Tensor, eps: float) -> Tensor:
    """Add attention's output to a stream, and then its feed-forward."""
    x = add_gated(stream.tokens, stream.modulation[2], attended)
    return add_feed_forward(x, stream.feed_forward, stream.modulation[3:6], eps)


def add_feed_forward(x: Tensor, layers: Any, modulation: Sequence[Tensor], eps: float) -> Tensor:
    shift, scale, gate = modulation
    return add_gated(x, gate, feed_forward(layers, modulated_norm(x, shift, scale, eps)))


def feed_forward(layers: Any, x: Tensor) -> Tensor:
    """Run a diffusers `FeedForward` with GELU, or FLUX.2's with SwiGLU."""
    if hasattr(layers, "linear_in"):
        output: Tensor = layers.linear_out(packed_swiglu(layers.linear_in(x)))
    else:
        activation = gelu if layers.net[0].approximate == "tanh" else functional.gelu
        output = layers.net[2](activation(layers.net[0].proj(x)))
    return output


def _normed_heads(x: Tensor, norm: Any, heads: int) -> Tensor:
    """Split into heads, with an RMS norm over each or over all. SD3 Medium has none."""
    if norm is not None:
        x = scaled_rms_norm(x.unflatten(-1, (-1, len(norm.weight))), norm.weight, norm.eps)
    return x.reshape(*x.shape[:2], heads, -1)


@fusable
def packed_swiglu(x: Tensor) -> Tensor:
    return swiglu(*x.chunk(2, dim=-1))
