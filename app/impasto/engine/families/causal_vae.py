"""Families with a causal video VAE. The defaults suit Wan's, and Qwen-Image's copy of it."""

from typing import Any

import torch

from impasto.engine.families.base import Family


class CausalVaeFamily(Family):
    """A family whose VAE gives the first frame one latent frame, and each group after it one."""

    def latent_shape(self, width: int, height: int, frames: int = 1) -> torch.Size:
        config = self._autoencoder_config
        # The 5B model's VAE patchifies the pixels before it downsamples.
        scale = 2 ** len(config["temperal_downsample"]) * (config.get("patch_size") or 1)
        length = 1 + (frames - 1) // 2 ** sum(config["temperal_downsample"])
        return torch.Size((config["z_dim"], length, height // scale, width // scale))

    def latent_statistics(self, autoencoder: Any, like: torch.Tensor) -> torch.Tensor:
        """Return each latent channel's mean and deviation, as two rows."""
        return like.new_tensor([autoencoder.config.latents_mean, autoencoder.config.latents_std])

    def encode_media(self, autoencoder: Any, pixels: torch.Tensor) -> torch.Tensor:
        latents: torch.Tensor = autoencoder.encode(pixels).latent_dist.mode().float()
        mean, deviation = self.latent_statistics(autoencoder, latents).view(2, -1, 1, 1, 1)
        return latents.sub(mean).div(deviation)

    def decode_media(self, autoencoder: Any, latents: torch.Tensor) -> torch.Tensor:
        latents = latents.float()
        mean, deviation = self.latent_statistics(autoencoder, latents).view(2, -1, 1, 1, 1)
        latents = (latents * deviation + mean).to(autoencoder.dtype)
        pixels: torch.Tensor = autoencoder.decode(latents).sample
        return pixels.float()

    def use_small_tiles(self, autoencoder: Any) -> None:
        # The stock tiles are small already: 256 pixels a side, or LTX's 512.
        autoencoder.enable_tiling()
