"""Draws the noise that a row is trained with: plain, offset, multi-resolution or perturbed."""

import torch
from torch.nn.functional import interpolate

from impasto.engine.training.noise import Noised, NoiseProcess
from impasto.settings.noise import NoiseSettings


def noised_for_training(
    latent: torch.Tensor, timestep: float, seed: int, process: NoiseProcess, settings: NoiseSettings
) -> Noised:
    """Noise a latent of `C, T, H, W`, with draws that depend on the seed alone."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(latent.shape, generator=generator)
    if settings.offset:
        noise += _offset(latent, settings, generator)
    if settings.pyramid_levels:
        noise = _with_pyramid(noise, settings, generator)
    noised = process.add_noise(latent, noise, timestep)
    if not settings.perturbation:
        return noised
    # Ning et al., 2023: the input gets the further noise, and the target does not.
    further = torch.randn(latent.shape, generator=generator)
    further *= settings.perturbation * (_uniform(generator) if settings.random_perturbation else 1)
    return noised._replace(latent=process.add_noise(latent, noise + further, timestep).latent)


def _offset(
    latent: torch.Tensor, settings: NoiseSettings, generator: torch.Generator
) -> torch.Tensor:
    """Draw one value for each channel."""
    values = torch.randn(len(latent), 1, 1, 1, generator=generator)
    strength = settings.offset * (_uniform(generator) if settings.random_offset else 1)
    if not settings.adaptive_offset:
        return strength * values
    means = latent.float().mean((1, 2, 3), keepdim=True).abs()
    return (strength + settings.adaptive_offset * means).clamp(min=0) * values


def _with_pyramid(
    noise: torch.Tensor, settings: NoiseSettings, generator: torch.Generator
) -> torch.Tensor:
    """Add ever coarser and weaker noise to each frame (Whitaker, 2023), and restore variance 1."""
    size = noise.shape[2:]
    for level in range(settings.pyramid_levels):
        shrinking = (2 + 2 * _uniform(generator)) ** level
        coarse_size = [max(1, int(side / shrinking)) for side in size]
        coarse = torch.randn(*noise.shape[:2], *coarse_size, generator=generator)
        noise = noise + settings.pyramid_discount**level * interpolate(
            coarse, size, mode="bilinear"
        )
        if 1 in coarse_size:
            break
    return noise / noise.std()


def _uniform(generator: torch.Generator) -> float:
    return torch.rand((), generator=generator).item()
