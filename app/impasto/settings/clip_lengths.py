"""The numbers of frames that a video VAE takes, and the latent frames that it makes of them."""

from typing import NamedTuple


class ClipLengths(NamedTuple):
    """A clip has `first` frames and any number of `step`s more. A picture has one frame."""

    step: int
    first: int = 1
    # The latent frames that each of those becomes.
    step_latents: int = 1
    first_latents: int = 1

    def at_most(self, frames: int) -> int:
        """Return the longest length that is no longer than `frames`."""
        return max(1, frames - (frames - self.first) % self.step)

    def latents(self, frames: int) -> int:
        """Count the latent frames of a clip or a picture."""
        return max(1, (frames - self.first) // self.step * self.step_latents + self.first_latents)

    def frames(self, latents: int) -> int:
        """Return the longest length that has no more latent frames than these."""
        return max(1, (latents - self.first_latents) // self.step_latents * self.step + self.first)


# Wan's: 4n + 1.
USUAL_LENGTHS = ClipLengths(4)
