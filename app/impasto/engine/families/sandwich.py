"""The lean block that Z-Image and Ideogram 4 share."""

from typing import Any

from torch import Tensor

from impasto.engine.adapters.layers import project
from impasto.engine.device.saved_tensors import kept_too
from impasto.engine.families.lean import Rope, add_rms_norm, rotated_heads, scaled_rms_norm, swiglu
from impasto.engine.families.tokens import attend


def sandwich_block(
    block: Any, x: Tensor, mask: Tensor | None, rope: Rope, modulation: Tensor | None
) -> Tensor:
    """Run a block. Each half has a norm before it and after, whose weights take the modulation."""
    norms = block.attention_norm1, block.attention_norm2, block.ffn_norm1, block.ffn_norm2
    weights, eps = [norm.weight for norm in norms], norms[0].eps
    if modulation is not None:
        scale_1, gate_1, scale_2, gate_2 = modulation.chunk(4, dim=2)
        factors = 1 + scale_1, gate_1.tanh(), 1 + scale_2, gate_2.tanh()
        weights = [weight * factor for weight, factor in zip(weights, factors, strict=True)]

    attn, mlp = block.attention, block.feed_forward
    query, key, value = project(
        scaled_rms_norm(x, weights[0], eps), attn.to_q, attn.to_k, attn.to_v
    )
    query, key = rotated_heads(query, attn.norm_q, rope), rotated_heads(key, attn.norm_k, rope)
    mixed = attend(query, key, value.view(key.shape), attn_mask=mask)
    x = add_rms_norm(x, attn.to_out[0](mixed), weights[1], eps)
    wide = swiglu(*project(scaled_rms_norm(x, weights[2], eps), mlp.w1, mlp.w3))
    branch = mlp.w2(wide)
    # A rerun can then stop before the block's last matmul, a fifth of its work.
    with kept_too():
        return add_rms_norm(x, branch, weights[3], eps)
