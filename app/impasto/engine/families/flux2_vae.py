"""The latents of FLUX.2's VAE, which FLUX.3 has too."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from impasto.engine.families.base import Family

# The VAE's statistics are per 2 x 2 patch, so latents are stored patchified.
_FOLD = 2


class Flux2VaeFamily(Family):
    def latent_shape(self, width: int, height: int, frames: int = 1) -> torch.Size:
        channels, _, rows, columns = super().latent_shape(width, height)
        return torch.Size((channels * _FOLD**2, 1, rows // _FOLD, columns // _FOLD))

    def encode_media(self, autoencoder: Any, pixels: Tensor) -> Tensor:
        latents = autoencoder.encode(pixels[:, :, 0]).latent_dist.mode().float()
        mean, deviation = _statistics(autoencoder)
        return ((pixel_unshuffle(latents, _FOLD) - mean) / deviation).unsqueeze(2)

    def decode_media(self, autoencoder: Any, latents: Tensor) -> Tensor:
        mean, deviation = _statistics(autoencoder)
        latents = pixel_shuffle(latents[:, :, 0] * deviation + mean, _FOLD)
        pixels: Tensor = autoencoder.decode(latents.to(autoencoder.dtype)).sample
        return pixels.float().unsqueeze(2)


def _statistics(autoencoder: Any) -> tuple[Tensor, Tensor]:
    variance = autoencoder.bn.running_var.float() + autoencoder.config.batch_norm_eps
    return autoencoder.bn.running_mean.float()[:, None, None], variance.sqrt()[:, None, None]
