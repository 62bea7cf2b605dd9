"""MiniMax H3 Image: H3's layers without sound, distilled to six noise levels with a head each."""

from types import MethodType
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from impasto.engine.families.minimax_blocks import use_lean_blocks, video_features
from impasto.engine.families.minimax_h3 import MiniMaxH3, as_vae_pixels, from_vae_pixels
from impasto.engine.tensors import Tensors
from impasto.engine.training.noise import Flow
from impasto.models.specs import blueprint_config, family_spec

_INDEX = blueprint_config(family_spec("minimax-h3-image"), "full", "index")
# Each head's noise level, from pure noise down, and then 0.
_LEVELS: list[float] = _INDEX["sample_sigmas"]
_HEADS = len(_LEVELS) - 1
# A level that was rounded up still belongs to its own head.
_ROUNDING = 1e-4


class _DistilledFlow(Flow):
    """Flow on the distilled levels alone. Each takes an equal share of the usual range."""

    def timestep(self, quantile: float, shape: torch.Size) -> float:
        return self.at_level(super().timestep(quantile, shape) / self.length)

    def at_level(self, level: float) -> float:
        return self.length * _LEVELS[min(int((1 - level) * _HEADS), _HEADS - 1)]

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        # Another number of steps is spread evenly along the levels, as in ComfyUI.
        sigmas = np.interp(np.arange(steps) * _HEADS / steps, range(_HEADS + 1), _LEVELS)
        scheduler = FlowMatchEulerDiscreteScheduler(self.length)
        scheduler.set_timesteps(sigmas=sigmas)
        return scheduler


class MiniMaxH3Image(MiniMaxH3):
    block_classes = ("MiniMaxH3ImageTokenRefinerBlock", "MiniMaxH3ImageTransformerBlock")
    flow_class = _DistilledFlow

    def encode_media(self, autoencoder: Any, pixels: Tensor) -> Tensor:
        encoded = autoencoder.encode(as_vae_pixels(pixels)[:, :, 0])
        latents: Tensor = encoded.latent_dist.mode().float()
        mean, deviation = self.latent_statistics(autoencoder, latents)[..., None, None]
        return latents.sub(mean).div(deviation).unsqueeze(2)

    def decode_media(self, autoencoder: Any, latents: Tensor) -> Tensor:
        latents = latents[:, :, 0].float()
        mean, deviation = self.latent_statistics(autoencoder, latents)[..., None, None]
        pixels = autoencoder.decode(latents * deviation + mean).sample
        return from_vae_pixels(pixels.float().unsqueeze(2))

    def predict(self, denoiser: Any, inputs: Tensors) -> Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            use_lean_blocks(denoiser)
        velocity: Tensor = denoiser(
            picture=self.as_patches(inputs["noisy"]),
            text=inputs["text"],
            level=inputs["timestep"].float() / 1000,
            text_mask=inputs.get("text_mask"),
        )
        return self.from_patches(-velocity.to(inputs["noisy"].dtype))


def _forward(
    model: Any, picture: Tensor, text: Tensor, level: Tensor, text_mask: Tensor | None
) -> Tensor:
    """Predict with the head whose step passes through each row's noise level."""
    features = video_features(model, picture, None, text, 1 - level[:, None], text_mask)
    # A graph cannot choose a layer by a value, so all the heads run. They are tiny.
    output: Tensor = model.pdd_proj_out[0](features)
    for head, start in zip(model.pdd_proj_out[1:], _LEVELS[1:-1], strict=True):
        output = torch.where(level[:, None, None] <= start + _ROUNDING, head(features), output)
    return output.view(picture.shape)


FAMILY = MiniMaxH3Image
