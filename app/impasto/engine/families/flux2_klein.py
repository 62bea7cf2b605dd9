"""FLUX.2 klein, which draws from text alone or edits a picture."""

import math
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from impasto.engine.families.base import TextParts
from impasto.engine.families.qwen_text import Qwen3Family
from impasto.engine.families.tokens import grid_points
from impasto.engine.tensors import Tensors
from impasto.engine.training.noise import Flow

_TEXT_LAYERS = (9, 18, 27)
# The VAE's statistics are per 2 x 2 patch, so latents are stored patchified.
_FOLD = 2
# The source image's RoPE position on the first axis. The generated image is at 0.
_BEFORE_PLACE = 10


class _KleinFlow(Flow):
    """A flow whose shift in sampling also depends on the number of steps."""

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._config)
        log_shift = compute_empirical_mu(math.prod(shape[1:]), steps)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=log_shift)
        return scheduler


class Flux2Klein(Qwen3Family):
    block_classes = ("Flux2TransformerBlock", "Flux2SingleTransformerBlock")
    token_dimensions: ClassVar = {"hidden_states": 1, "image_rotary_emb": 0}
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

    def latent_shape(self, width: int, height: int, frames: int = 1) -> torch.Size:
        channels, _, rows, columns = super().latent_shape(width, height)
        return torch.Size((channels * _FOLD**2, 1, rows // _FOLD, columns // _FOLD))

    def encode_media(self, autoencoder: Any, pixels: torch.Tensor) -> torch.Tensor:
        latents = autoencoder.encode(pixels[:, :, 0]).latent_dist.mode().float()
        mean, deviation = _statistics(autoencoder)
        return ((pixel_unshuffle(latents, _FOLD) - mean) / deviation).unsqueeze(2)

    def decode_media(self, autoencoder: Any, latents: torch.Tensor) -> torch.Tensor:
        mean, deviation = _statistics(autoencoder)
        latents = pixel_shuffle(latents[:, :, 0] * deviation + mean, _FOLD)
        pixels: torch.Tensor = autoencoder.decode(latents.to(autoencoder.dtype)).sample
        return pixels.float().unsqueeze(2)

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        noisy, text = inputs["noisy"], inputs["text"]
        pictures = {0: noisy}
        if "before" in inputs:
            pictures[_BEFORE_PLACE] = inputs["before"].to(noisy.dtype)
        output: torch.Tensor = denoiser(
            hidden_states=torch.cat([each.flatten(2).mT for each in pictures.values()], dim=1),
            timestep=inputs["timestep"] / 1000,
            encoder_hidden_states=text,
            img_ids=torch.cat([_positions(*picture) for picture in pictures.items()]),
            txt_ids=pad(torch.arange(text.shape[1], device=text.device)[:, None], (3, 0)),
        ).sample
        return output[:, : math.prod(noisy.shape[2:])].mT.reshape(noisy.shape)


def _statistics(autoencoder: Any) -> tuple[torch.Tensor, torch.Tensor]:
    variance = autoencoder.bn.running_var.float() + autoencoder.config.batch_norm_eps
    return autoencoder.bn.running_mean.float()[:, None, None], variance.sqrt()[:, None, None]


def _positions(place: int, latents: torch.Tensor) -> torch.Tensor:
    """Return each token's position: its image, row and column, and 0 on the text's axis."""
    rows, columns = latents.shape[3:]
    return grid_points([(place, place + 1), (0, rows), (0, columns), (0, 1)], latents.device)


FAMILY = Flux2Klein
