"""How a family's latents are noised, what it learns to predict, and how it is sampled."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
)

from impasto.settings.noise import NoiseSettings
from impasto.settings.schema import ModelSettings

_HIGHEST_SNR = 1000
# That of OneTrainer's presets for Chroma.
_PARABOLA_STEEPNESS = 7.7


class Noised(NamedTuple):
    latent: torch.Tensor
    target: torch.Tensor


class NoiseProcess(Protocol):
    """A way to noise latents that have no batch dimension, in the stock scheduler's timesteps."""

    prediction: str
    # Timesteps are below this.
    length: int

    def timestep(self, quantile: float, shape: torch.Size) -> float:
        """Return a timestep by the training distribution's inverse CDF."""

    def at_level(self, level: float) -> float:
        """Return the timestep that is this share of the way from the picture to pure noise."""

    def add_noise(self, latent: torch.Tensor, noise: torch.Tensor, timestep: float) -> Noised: ...

    def signal_share(self, timestep: float) -> float:
        """Return the picture's factor in a noised latent, over its and the noise's together."""

    def loss_weight(self, timestep: float) -> float: ...

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        """Make a stock scheduler with its timesteps set."""


class Diffusion:
    """DDPM's discrete noise, with epsilon or v prediction."""

    def __init__(
        self,
        config: dict[str, Any],
        model: ModelSettings,
        noise: NoiseSettings,
        in_pixels: bool,
        revision: int,
    ) -> None:
        self.prediction: str = model.prediction or "epsilon"
        self._gamma, self._revision = noise.min_snr_gamma, revision
        self._sampler = DDIMScheduler if in_pixels else EulerDiscreteScheduler
        self._config = config | {
            "prediction_type": "v_prediction" if self.prediction == "v" else "epsilon",
            "rescale_betas_zero_snr": bool(model.zero_terminal_snr),
        }
        if model.zero_terminal_snr:
            # The other spacings never visit the last timestep, where such a model must start.
            self._config["timestep_spacing"] = "trailing"
        self._signal: list[float] = DDPMScheduler.from_config(self._config).alphas_cumprod.tolist()
        self.length, self._is_debiased = len(self._signal), noise.debiased

    def timestep(self, quantile: float, shape: torch.Size) -> float:
        return self.at_level(quantile)

    def at_level(self, level: float) -> float:
        return min(math.floor(level * self.length), self.length - 1)

    def add_noise(self, latent: torch.Tensor, noise: torch.Tensor, timestep: float) -> Noised:
        signal = self._signal[round(timestep)]
        kept, added = math.sqrt(signal), math.sqrt(1 - signal)
        target = kept * noise - added * latent if self.prediction == "v" else noise
        return Noised(kept * latent + added * noise, target)

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        scheduler = self._sampler.from_config(self._config)
        scheduler.set_timesteps(steps)
        return scheduler

    def signal_share(self, timestep: float) -> float:
        signal = self._signal[round(timestep)]
        return math.sqrt(signal) / (math.sqrt(signal) + math.sqrt(1 - signal))

    def loss_weight(self, timestep: float) -> float:
        signal = self._signal[round(timestep)]
        snr = signal / (1 - signal)
        return self._min_snr_weight(snr) * self._debiasing_weight(snr)

    def _debiasing_weight(self, snr: float) -> float:
        """Return the weight of Yu et al., 2023, with sd-scripts' cap and its form for v."""
        if not self._is_debiased:
            return 1.0
        snr = min(snr, _HIGHEST_SNR)
        return 1 / (snr + 1 if self.prediction == "v" else math.sqrt(snr))

    def _min_snr_weight(self, snr: float) -> float:
        """Return the weight of Hang et al., 2023."""
        # The formula would never train the pure noise that a zero-terminal-SNR model starts from.
        if not self._gamma or (snr == 0 and self._revision > 1):
            return 1.0
        return min(snr, self._gamma) / (snr + 1 if self.prediction == "v" else snr)


class Flow:
    """Rectified flow: level 0 is the picture, level 1 pure noise."""

    prediction = "flow"

    def __init__(self, config: dict[str, Any], noise: NoiseSettings, patch: int) -> None:
        self._config = FlowMatchEulerDiscreteScheduler.from_config(config).config
        self._settings, self._patch = noise, patch
        self.length: int = self._config.num_train_timesteps

    def timestep(self, quantile: float, shape: torch.Size) -> float:
        level = self._unshifted(min(max(quantile, 1e-9), 1 - 1e-9))
        is_dynamic = self._config.use_dynamic_shifting
        shift = self._settings.shift or (math.exp(self._log_shift(shape)) if is_dynamic else 1.0)
        return self.length * shift * level / (1 + (shift - 1) * level)

    def at_level(self, level: float) -> float:
        return self.length * level

    def add_noise(self, latent: torch.Tensor, noise: torch.Tensor, timestep: float) -> Noised:
        return Noised(torch.lerp(latent, noise, timestep / self.length), noise - latent)

    def signal_share(self, timestep: float) -> float:
        return 1 - timestep / self.length

    def loss_weight(self, timestep: float) -> float:
        return 1.0

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        # Stretching a lone step to end at `shift_terminal` divides by zero.
        lone = {"shift_terminal": None} if steps == 1 else {}
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(dict(self._config) | lone)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=self._log_shift(shape))
        return scheduler

    def _unshifted(self, quantile: float) -> float:
        settings = self._settings
        if settings.distribution == "logit_normal":
            logit = NormalDist(settings.logit_mean, settings.logit_std).inv_cdf(quantile)
            return 1 / (1 + math.exp(-logit))
        if settings.distribution == "mode":
            # Esser et al., 2024, equation 20, with their best scale.
            u = 1 - quantile
            return 1 - u - 1.29 * (math.cos(math.pi * u / 2) ** 2 - 1 + u)
        if settings.distribution == "parabola":
            # The density is 2 - steepness * (level - 0.5) ** 2, so the CDF is a cubic.
            root = math.sqrt(2 / _PARABOLA_STEEPNESS)
            area = (2 * quantile - 1) * (1 - _PARABOLA_STEEPNESS / 24)
            return 0.5 + 2 * root * math.sin(math.asin(0.75 * area / root) / 3)
        return quantile

    def _log_shift(self, shape: torch.Size) -> float:
        """Return mu, which grows with the token count: larger images need more noise."""
        config, tokens = self._config, math.prod(shape[1:]) / self._patch**2
        share = (tokens - config.base_image_seq_len) / (
            config.max_image_seq_len - config.base_image_seq_len
        )
        return float(config.base_shift + share * (config.max_shift - config.base_shift))
