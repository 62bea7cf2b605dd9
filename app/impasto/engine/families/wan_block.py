"""A forward for Wan's transformer block that keeps no activation in fp32.

diffusers upcasts the picture tokens around every norm and gate, and autograd keeps those copies.
At a clip's token count each is hundreds of megabytes. The kernels used here work in fp32 inside.
"""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from impasto.engine.families.tokens import attend
from impasto.models.specs import family_spec

_TEXT_TOKENS = family_spec("wan").caption_tokens

# Cosines and sines, each `1, tokens, 1, head width`, with every angle given twice.
Rope = tuple[torch.Tensor, torch.Tensor]


def make_lean(block: nn.Module) -> None:
    # An instance's own `forward` is already this one, or a BlockRunner that wraps it.
    if "forward" not in vars(block):
        block.forward = MethodType(_forward, block)


def _forward(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    temb: torch.Tensor,
    rotary_emb: Rope,
) -> torch.Tensor:
    """Run a block. `temb` is `B, 6, width`, or `B, tokens, 6, width` for a timestep per token."""
    x, time = hidden_states, temb if temb.ndim == 4 else temb[:, None]

    def modulation(row: int, offset: int = 0) -> torch.Tensor:
        value: torch.Tensor = block.scale_shift_table[0, row].float() + offset + time[:, :, row]
        return value.to(x.dtype)

    normed = torch.addcmul(modulation(0), _norm(block.norm1, x), modulation(1, 1))
    x = torch.addcmul(x, _self_attention(block.attn1, normed, rotary_emb), modulation(2))
    x = x + _cross_attention(block.attn2, _norm(block.norm2, x), encoder_hidden_states)
    normed = torch.addcmul(modulation(3), _norm(block.norm3, x), modulation(4, 1))
    return torch.addcmul(x, block.ffn(normed), modulation(5))


def _norm(layer: Any, x: torch.Tensor) -> torch.Tensor:
    if isinstance(layer, nn.Identity):
        return x
    weight, bias = (None if p is None else p.to(x.dtype) for p in (layer.weight, layer.bias))
    return functional.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)


def _self_attention(attn: Any, x: torch.Tensor, rope: Rope) -> torch.Tensor:
    query = _rotate(attn.norm_q(attn.to_q(x)), rope)
    key = _rotate(attn.norm_k(attn.to_k(x)), rope)
    inputs, split = (attn.heads, query, key, attn.to_v(x)), getattr(attn, "token_split", None)
    mixed = split.attend(_attend, *inputs) if split else _attend(*inputs)
    output: torch.Tensor = attn.to_out[0](mixed)
    return output


def _cross_attention(attn: Any, x: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
    """Attend to the text, and separately to the CLIP tokens before it in Wan 2.1's I2V."""
    seen, text = context[:, :-_TEXT_TOKENS], context[:, -_TEXT_TOKENS:]
    query = attn.norm_q(attn.to_q(x))
    mixed = _attend(attn.heads, query, attn.norm_k(attn.to_k(text)), attn.to_v(text))
    if attn.add_k_proj is not None:
        key = attn.norm_added_k(attn.add_k_proj(seen))
        mixed = mixed + _attend(attn.heads, query, key, attn.add_v_proj(seen))
    output: torch.Tensor = attn.to_out[0](mixed)
    return output


def _attend(heads: int, *inputs: torch.Tensor) -> torch.Tensor:
    return attend(*(each.unflatten(-1, (heads, -1)) for each in inputs))


def _rotate(x: torch.Tensor, rope: Rope) -> torch.Tensor:
    cos, sin = rope
    heads = x.unflatten(-1, (-1, cos.shape[-1]))
    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    quarter_turn = torch.stack([-odd, even], dim=-1).flatten(-2)
    return torch.addcmul(heads * cos, quarter_turn, sin).flatten(2).to(x.dtype)
