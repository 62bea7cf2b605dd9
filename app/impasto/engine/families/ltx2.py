"""LTX-2.3 and 2.5, without their sound: the lean forward runs the video stream alone.

That is how their publisher trains on silent clips, and what ComfyUI computes when given no sound.
"""

import math
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from impasto.engine.adapters.layers import project
from impasto.engine.device.fusion import fusable
from impasto.engine.families.base import TextParts
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.lean import Rope, add_gated, gelu, modulated_norm, use_forward
from impasto.engine.families.sublayers import as_heads, modulation_rows
from impasto.engine.families.tokens import attend, grid_points
from impasto.engine.tensors import Tensors

_TEXT_EPS = 1e-6


class Ltx2(CausalVaeFamily):
    block_classes = ("LTX2VideoTransformerBlock",)

    # Text

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        encoder, connectors = parts["text_encoder"], parts["connectors"]
        # Gemma 4's tokenizer adds no start token, so the publisher and ComfyUI add it themselves.
        tokenizer = parts["tokenizer"]
        marked = tokenizer.bos_token + caption.strip()
        tokens = self.caption_ids(tokenizer, marked, encoder.device, add_special_tokens=False)
        states = encoder.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        # diffusers pads before it projects, which takes gigabytes, and encodes for the sound too.
        text = _project_states(connectors, states)
        missing = self.caption_tokens - text.shape[1]
        # The connector puts its learned registers where the mask is very negative.
        mask = functional.pad(torch.zeros_like(text[..., 0]), (0, missing), value=-math.inf)
        connector = connectors.video_connector
        connector.rope.double_precision = _has_fp64(text.device)
        text, _ = connector(functional.pad(text, (0, 0, 0, missing)), mask[:, None, None])
        return {"text": text[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (self.caption_tokens, self.denoiser_config["cross_attention_dim"])}

    # Media

    def latent_shape(self, width: int, height: int, frames: int = 1) -> torch.Size:
        config = self.denoiser_config
        time, rows, columns = config["vae_scale_factors"]
        length = 1 + (frames - 1) // time
        return torch.Size((config["in_channels"], length, height // rows, width // columns))

    def latent_statistics(self, autoencoder: Any, like: Tensor) -> Tensor:
        return torch.stack([autoencoder.latents_mean, autoencoder.latents_std]).to(like)

    # Denoising

    def predict(self, denoiser: Any, inputs: Tensors) -> Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            use_forward(denoiser.transformer_blocks, _block)
        latent = inputs["noisy"]
        frames, rows, columns = latent.shape[2:]
        velocity: Tensor = denoiser(
            hidden_states=latent.flatten(2).mT,
            encoder_hidden_states=inputs["text"],
            timestep=inputs["timestep"],
            num_frames=frames,
            height=rows,
            width=columns,
            fps=self.settings.data.fps,
        )[0]
        return velocity.mT.reshape(latent.shape)


def _has_fp64(device: torch.device) -> bool:
    """Tell whether RoPE's rates can be worked out in fp64, as the publisher does."""
    return device.type != "mps"


def _project_states(connectors: Any, states: tuple[Tensor, ...]) -> Tensor:
    """Normalise each of Gemma's layers, and project them all together to the video's width."""
    config = connectors.config
    normed = [functional.rms_norm(each, each.shape[-1:], eps=_TEXT_EPS) for each in states]
    scale = math.sqrt(config.video_hidden_dim / config.caption_channels)
    text: Tensor = connectors.video_text_proj_in(torch.stack(normed, dim=-1).flatten(2) * scale)
    return text


def _forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    num_frames: int,
    height: int,
    width: int,
    fps: float,
) -> tuple[Tensor]:
    """Stand in for diffusers' forward, with those of its arguments that concern the video."""
    x = model.proj_in(hidden_states)
    if model.config.use_keyframes_abs_pos_embedding:
        # It marks the latent frame that holds a single frame. The publisher and ComfyUI always add
        # it, and diffusers' plain pipeline never does.
        first, rest = x.tensor_split([height * width], dim=1)
        x = torch.cat([first + model.keyframes_abs_pos_embedding.to(x.dtype), rest], dim=1)
    rope = _rope(model.rope, (num_frames, height, width), fps, x)
    modulation, time = model.time_embed(timestep, hidden_dtype=x.dtype)
    text_modulation, _ = model.prompt_adaln(timestep, hidden_dtype=x.dtype)
    for block in model.transformer_blocks:
        x = block(x, modulation, encoder_hidden_states, text_modulation, rope)
    table = model.scale_shift_table.to(x.dtype)
    shift, scale = modulation_rows(table + time[:, None], x.shape[-1])
    return (model.proj_out(modulated_norm(x, shift, scale, model.norm_out.eps)),)


def _rope(embedding: Any, grid: tuple[int, int, int], fps: float, like: Tensor) -> Rope:
    """Place each token by its span in seconds and pixels. Every head has angles of its own."""
    starts = grid_points([(0, count) for count in grid], like.device).T.float()
    spans = torch.stack([starts, starts + 1], dim=-1)
    time, rows, columns = (
        each * scale for each, scale in zip(spans, embedding.scale_factors, strict=True)
    )
    # The first latent frame holds a single frame.
    seconds = (time + embedding.causal_offset - embedding.scale_factors[0]).clamp(min=0) / fps
    embedding.double_precision = _has_fp64(like.device)
    tables = embedding(torch.stack([seconds, rows, columns])[None])
    cos, sin = (table.transpose(1, 2).to(like.dtype) for table in tables)
    return Rope(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1), by_halves=True)


def _block(
    block: Any, x: Tensor, modulation: Tensor, text: Tensor, text_modulation: Tensor, rope: Rope
) -> Tensor:
    width, eps = x.shape[-1], block.norm1.eps
    rows = modulation_rows(modulation + block.scale_shift_table.flatten().to(x.dtype), width)
    table = block.prompt_scale_shift_table.flatten().to(x.dtype)
    shift, scale = modulation_rows(text_modulation + table, width)

    attn, normed = block.attn1, _modulated_rms_norm(x, rows[0], rows[1], eps)
    heads = as_heads(attn, project(normed, attn.to_q, attn.to_k, attn.to_v), rope)
    x = add_gated(x, rows[2], _gated_attention(attn, normed, heads))

    # The text's rows come after the feed-forward's in the table.
    attn, normed = block.attn2, _modulated_rms_norm(x, rows[6], rows[7], eps)
    text = torch.addcmul(shift, text, 1 + scale)
    heads = as_heads(attn, [attn.to_q(normed), *project(text, attn.to_k, attn.to_v)], None)
    x = add_gated(x, rows[8], _gated_attention(attn, normed, heads))

    layers, normed = block.ff.net, _modulated_rms_norm(x, rows[3], rows[4], eps)
    return add_gated(x, rows[5], layers[2](gelu(layers[0].proj(normed))))


def _gated_attention(attn: Any, x: Tensor, heads: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    output: Tensor = attn.to_out[0](_gate_heads(attend(*heads), attn.to_gate_logits(x)))
    return output


@fusable
def _gate_heads(mixed: Tensor, logits: Tensor) -> Tensor:
    heads = mixed.view(*logits.shape, -1)
    return (heads * (2 * logits.sigmoid())[..., None]).flatten(2)


@fusable
def _modulated_rms_norm(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, functional.rms_norm(x, x.shape[-1:], eps=eps), 1 + scale)


FAMILY = Ltx2
