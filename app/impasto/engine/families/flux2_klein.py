"""FLUX.2 klein, which draws from text alone or edits from one or more pictures."""

import math
from functools import cached_property
from types import MethodType
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor
from torch.nn.functional import pad

from impasto.engine.device.fusion import fusable
from impasto.engine.families.base import TextParts, pictures_in
from impasto.engine.families.flux2_vae import Flux2VaeFamily
from impasto.engine.families.flux_blocks import make_blocks_lean, run_blocks
from impasto.engine.families.lean import (
    Rope,
    add_gated,
    clip_fp16,
    modulated_norm,
    rotated_heads,
    swiglu,
)
from impasto.engine.families.qwen_text import Qwen3Family
from impasto.engine.families.sublayers import RmsNorm, modulation_rows
from impasto.engine.families.tokens import attend, grid_points
from impasto.engine.tensors import Tensors
from impasto.engine.training.noise import Flow

_TEXT_LAYERS = (9, 18, 27)
# How far apart the images are on RoPE's first axis. The generated one is at 0.
_SPACING = 10


class _KleinFlow(Flow):
    """A flow whose shift in sampling also depends on the number of steps."""

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._config)
        log_shift = compute_empirical_mu(math.prod(shape[1:]), steps)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=log_shift)
        return scheduler


class Flux2Klein(Qwen3Family, Flux2VaeFamily):
    block_classes = ("Flux2TransformerBlock", "Flux2SingleTransformerBlock")
    flow_class = _KleinFlow

    @cached_property
    def has_distilled_guidance(self) -> bool:
        # The few-step models have their guidance built in, at a fixed scale.
        return bool(self.model.index.get("is_distilled"))

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        # The denoiser attends to the padding too.
        states = self.hidden_states(parts, caption, thinking=False, padded=True)
        return {"text": torch.cat([states[layer][0] for layer in _TEXT_LAYERS], dim=-1)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (self.caption_tokens, self.denoiser_config["joint_attention_dim"])}

    def predict(self, denoiser: Any, inputs: Tensors) -> Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            make_blocks_lean(denoiser, _single_stream)
        noisy, text = inputs["noisy"], inputs["text"]
        pictures = {_SPACING * place: each for place, each in enumerate(pictures_in(inputs))}
        output: Tensor = denoiser(
            hidden_states=torch.cat([each.flatten(2).mT for each in pictures.values()], dim=1),
            timestep=inputs["timestep"] / 1000,
            encoder_hidden_states=text,
            img_ids=torch.cat([_positions(*picture) for picture in pictures.items()]),
            txt_ids=pad(torch.arange(text.shape[1], device=text.device)[:, None], (3, 0)),
        )[0]
        return output[:, : math.prod(noisy.shape[2:])].mT.reshape(noisy.shape)


def _positions(place: int, latents: Tensor) -> Tensor:
    """Return each token's position: its image, row and column, and 0 on the text's axis."""
    rows, columns = latents.shape[3:]
    return grid_points([(place, place + 1), (0, rows), (0, columns), (0, 1)], latents.device)


def _forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_ids: Tensor,
    txt_ids: Tensor,
) -> tuple[Tensor]:
    """Stand in for diffusers' forward, with its arguments. Blocks of a kind share a modulation."""
    time = model.time_guidance_embed(timestep.to(hidden_states.dtype) * 1000, None)
    both = [model.double_stream_modulation_img(time), model.double_stream_modulation_txt(time)]
    double = torch.cat(both, dim=-1).unflatten(-1, (-1, time.shape[-1]))
    by_block = [double] * len(model.transformer_blocks)
    by_block += [model.single_stream_modulation(time)] * len(model.single_transformer_blocks)
    ids = torch.cat([txt_ids, img_ids])
    tokens = run_blocks(
        model, hidden_states, encoder_hidden_states, ids, None, by_block.__getitem__
    )
    return (model.proj_out(model.norm_out(tokens, time)),)


def _single_stream(block: Any, x: Tensor, time: Tensor, rope: Rope, mask: Tensor | None) -> Tensor:
    attn, (shift, scale, gate) = block.attn, modulation_rows(time, x.shape[-1])
    packed = attn.to_qkv_mlp_proj(modulated_norm(x, shift, scale, block.norm.eps))
    weights, eps = (attn.norm_q.weight, attn.norm_k.weight), attn.norm_q.eps
    *heads, wide = _unpack(packed, attn.inner_dim, *weights, eps, rope.cos, rope.sin)
    joined = torch.cat([attend(*heads, attn_mask=mask), wide], dim=-1)
    return clip_fp16(add_gated(x, gate, attn.to_out(joined)))


@fusable
def _unpack(
    packed: Tensor,
    width: int,
    of_query: Tensor,
    of_key: Tensor,
    eps: float,
    cos: Tensor,
    sin: Tensor,
) -> tuple[Tensor, ...]:
    """Turn one layer's output into the heads of queries, keys and values, and the MLP's SwiGLU."""
    half, rope = (packed.shape[-1] - 3 * width) // 2, Rope(cos, sin)
    query, key, value, gate, wide = packed.split([width, width, width, half, half], dim=-1)
    query = rotated_heads(query, RmsNorm(of_query, eps), rope)
    key = rotated_heads(key, RmsNorm(of_key, eps), rope)
    # Compiled, a view of the input would get a gradient of its own, as wide as all of it.
    return query, key, value.contiguous().view(key.shape), swiglu(gate, wide)


FAMILY = Flux2Klein
