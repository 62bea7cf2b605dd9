"""Ideogram 4.

diffusers' forward takes text and picture at every token, and a mask of every pair of tokens. The
one here runs the same layers on each kind of token alone, and masks only a batch's padding.
"""

import json
import math
from types import MethodType
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor, nn
from torch.nn.functional import silu

from impasto.dataset.captions.structured import as_structured
from impasto.engine.families.base import Family, TextParts, tokens_beyond
from impasto.engine.families.lean import Rope, key_mask, rope_of, use_forward
from impasto.engine.families.qwen_text import CLOSING, SHORT_CAPTION, token_ids
from impasto.engine.families.sandwich import sandwich_block
from impasto.engine.families.tokens import grid_size, positions
from impasto.engine.tensors import Tensors
from impasto.engine.training.noise import Flow
from impasto.settings.noise import NoiseSettings
from impasto_resources import FAMILIES

_PATCH = 2
_OPENING = "<|im_start|>user\n"
# The picture's RoPE positions start here on every axis, clear of the text's.
_PICTURE_START = 65536
_TIME_SCALE = 1e4
# The publisher's schedule: the deviation of its logits, the largest, and its unshifted size.
_LOGIT_STD, _LARGEST_LOGIT, _UNSHIFTED_TOKENS = 1.5, 9, 1024


class _IdeogramFlow(Flow):
    """A flow whose samples take logit-normal steps. No scheduler's config describes its shift."""

    def __init__(self, config: dict[str, Any], noise: NoiseSettings, patch: int) -> None:
        super().__init__({"use_dynamic_shifting": True}, noise, patch)

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        quantiles = torch.linspace(1, 1 / steps, steps, dtype=torch.float64)
        logits = self._log_shift(shape) + _LOGIT_STD * torch.special.ndtri(quantiles)
        scheduler = FlowMatchEulerDiscreteScheduler()
        scheduler.set_timesteps(sigmas=logits.clamp(max=_LARGEST_LOGIT).sigmoid().tolist())
        return scheduler

    def _log_shift(self, shape: torch.Size) -> float:
        return math.log(math.prod(shape[1:]) / self._patch**2 / _UNSHIFTED_TOKENS) / 2


class Ideogram4(Family):
    """Ideogram 4. CFG steers away from the empty prompt, in place of a second transformer."""

    block_classes = ("Ideogram4TransformerBlock",)
    patch = _PATCH
    flow_class = _IdeogramFlow

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Interleave the outputs of every third layer and of the last, channel by channel."""
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        # transformers would hand back the last layer's output with this norm applied.
        encoder.language_model.norm = nn.Identity()
        ids = token_ids(tokenizer, _OPENING + as_structured(caption))[: self._room(tokenizer)]
        chat = torch.tensor([ids + token_ids(tokenizer, CLOSING)], device=encoder.device)
        states = encoder(chat, output_hidden_states=True, use_cache=False).hidden_states
        return {"text": torch.stack([*states[1:-1:3], states[-1]], dim=-1)[0].flatten(1)}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (SHORT_CAPTION, self.denoiser_config["llm_features_dim"])}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        tokenizer = tokenizers["tokenizer"]
        return tokens_beyond(self._room(tokenizer), tokenizer, _OPENING + as_structured(caption))

    def _room(self, tokenizer: Any) -> int:
        return self.caption_tokens - len(token_ids(tokenizer, CLOSING))

    def encode_media(self, autoencoder: Any, pixels: Tensor) -> Tensor:
        latents: Tensor = autoencoder.encode(pixels[:, :, 0]).latent_dist.mode().float()[:, :, None]
        shift, scale = _statistics(latents)
        return latents.sub(shift).div(scale)

    def decode_media(self, autoencoder: Any, latents: Tensor) -> Tensor:
        shift, scale = _statistics(latents)
        latents = (latents * scale + shift)[:, :, 0]
        pixels: Tensor = autoencoder.decode(latents.to(autoencoder.dtype)).sample
        return pixels.float().unsqueeze(2)

    def predict(self, denoiser: Any, inputs: Tensors) -> Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            use_forward(self.blocks(denoiser), _block)
        noisy = inputs["noisy"]
        # Ideogram's time runs from noise to picture, and so does the velocity that it predicts.
        time = 1 - inputs["timestep"] / 1000
        places = positions(noisy, _PATCH) + _PICTURE_START
        velocity = denoiser(
            as_patches(noisy), time, inputs["text"], places, inputs.get("text_mask")
        )
        return -_as_latents(velocity, noisy)


def as_patches(latents: Tensor) -> Tensor:
    """Return tokens whose values run by row, column and channel. FLUX.2 has the channel first."""
    rows, columns = grid_size(latents, _PATCH)
    patches = latents.reshape(len(latents), -1, rows, _PATCH, columns, _PATCH)
    return patches.permute(0, 2, 4, 3, 5, 1).reshape(len(latents), rows * columns, -1)


def _as_latents(tokens: Tensor, like: Tensor) -> Tensor:
    patches = tokens.reshape(len(tokens), *grid_size(like, _PATCH), _PATCH, _PATCH, -1)
    return patches.permute(0, 5, 1, 3, 2, 4).reshape(len(tokens), *like.shape[1:])


def patch_statistics() -> Tensor:
    """Return the publisher's shift and scale for a token's values. FLUX.2's VAE holds others."""
    stored = json.loads((FAMILIES / "ideogram4" / "latent_statistics.json").read_bytes())
    return torch.tensor([stored["shift"], stored["scale"]])


def _statistics(latents: Tensor) -> Tensor:
    """Return the shift and the scale, each in the shape of one of the latents."""
    tokens = math.prod(grid_size(latents, _PATCH))
    return _as_latents(
        patch_statistics()[:, None].to(latents.device).expand(-1, tokens, -1), latents
    )


def _forward(
    model: Any,
    patches: Tensor,
    time: Tensor,
    text: Tensor,
    places: Tensor,
    text_mask: Tensor | None,
) -> Tensor:
    kinds = model.embed_image_indicator(torch.arange(2, device=text.device))
    words = model.llm_cond_proj(model.llm_cond_norm(text)) + kinds[0]
    x = torch.cat([words, model.input_proj(patches) + kinds[1]], dim=1)
    modulation = silu(model.adaln_proj(_embed_time(model.t_embedding, time, x.dtype)))[:, None]
    length = text.shape[1]
    of_words = torch.arange(length, device=text.device)[:, None].expand(-1, 3)
    rope = rope_of(_angles(model.config, torch.cat([of_words, places])), x.dtype, by_halves=True)
    mask = key_mask(text_mask, 0, patches.shape[1])
    for block in model.layers:
        x = block(x, mask, rope, modulation)
    velocity: Tensor = model.final_layer(x[:, length:], modulation)
    return velocity


def _embed_time(layers: Any, time: Tensor, dtype: torch.dtype) -> Tensor:
    """Embed the time as diffusers does, but without first rounding it to the model's dtype."""
    half = layers.dim // 2
    rates = (torch.arange(half, device=time.device) * -(math.log(_TIME_SCALE) / (half - 1))).exp()
    angles = _TIME_SCALE * time[:, None] * rates
    waves = torch.cat([angles.sin(), angles.cos()], dim=-1).to(dtype)
    embedded: Tensor = layers.mlp_out(silu(layers.mlp_in(waves)))
    return embedded


def _angles(config: Any, places: Tensor) -> Tensor:
    """Return RoPE's angles in fp32. The three axes take turns, and the first has the slow rest."""
    width, (_, for_rows, for_columns) = config.attention_head_dim, config.mrope_section
    pairs = torch.arange(width // 2, device=places.device)
    axes = pairs % 3
    axes = axes * (pairs < 3 * torch.where(axes == 1, for_rows, for_columns))
    angles: Tensor = places[None, :, axes] * (1 / config.rope_theta ** (2 * pairs / width))
    return angles


def _block(block: Any, x: Tensor, mask: Tensor | None, rope: Rope, time: Tensor) -> Tensor:
    return sandwich_block(block, x, mask, rope, block.adaln_modulation(time))


FAMILY = Ideogram4
