"""The former home of `Latents`."""

from impasto.engine.encoding.latents import Latents as Latents
