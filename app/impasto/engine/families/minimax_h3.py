"""MiniMax H3, whose text, sound and video are one sequence. The sound is held at silence.

Its time runs from 0 for noise to 1 for a clean clip, and it predicts the way to the clip.
"""

import math
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from impasto.engine.families.base import TextParts
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.minimax_blocks import SOUND_PER_FRAME, use_lean_blocks, video_features
from impasto.engine.tensors import Tensors

# What its tokenizer has beyond Qwen's, in the order of their ids.
_OWN_TOKENS = ["<d>", "</d>", "<|cutoff|>"] + [
    f"<|{what}_{edge}|>" for what in ("lyrics", "caption") for edge in ("start", "end")
]
# The VAE takes ImageNet's normalisation of pixels from 0 to 1.
_PIXEL_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# One draw of the noise level is shifted by 12 for the video, and by 3 for the sound.
_SOUND_SHIFT = 3 / 12


class MiniMaxH3(CausalVaeFamily):
    block_classes = ("MiniMaxH3TokenRefinerBlock", "MiniMaxH3TransformerBlock")
    patch = 2

    # Text

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        tokenizer.add_tokens(_OWN_TOKENS, special_tokens=True)
        # The sequence needs some text, so ComfyUI reads an empty caption as one padding token.
        ids = self.caption_ids(tokenizer, caption or tokenizer.pad_token, encoder.device)
        # The state is from the middle of the published encoder, and so has no final norm.
        encoder.language_model.norm = nn.Identity()
        return {"text": encoder(ids, use_cache=False).last_hidden_state[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (64, self.denoiser_config["text_dim"])}

    # Media

    def latent_shape(self, width: int, height: int, frames: int = 1) -> torch.Size:
        config, length = self._autoencoder_config, self.model.spec.clip_lengths.latents(frames)
        scale = math.prod(config["spatial_downsample_factors"])
        return torch.Size((config["latent_channels"], length, height // scale, width // scale))

    def encode_media(self, autoencoder: Any, pixels: Tensor) -> Tensor:
        return super().encode_media(autoencoder, as_vae_pixels(pixels))

    def decode_media(self, autoencoder: Any, latents: Tensor) -> Tensor:
        lengths, count = self.model.spec.clip_lengths, latents.shape[2]
        # The decoder needs a whole chunk, so a picture or the shortest clip is held for longer.
        missing = max(0, lengths.first_latents + lengths.step_latents - count)
        held = functional.pad(latents, (0, 0, 0, 0, 0, missing), mode="replicate")
        pixels = super().decode_media(autoencoder, held)
        return from_vae_pixels(pixels[:, :, : lengths.frames(count)])

    # Denoising

    def predict(self, denoiser: Any, inputs: Tensors) -> Tensor:
        if "forward" not in vars(denoiser):
            denoiser.forward = MethodType(_forward, denoiser)
            use_lean_blocks(denoiser)
        latent, timestep = inputs["noisy"], inputs["timestep"].float()
        level = timestep / 1000
        sound_level = _SOUND_SHIFT * level / (1 + (_SOUND_SHIFT - 1) * level)
        rows = 2 * round(self.model.spec.clip_lengths.frames(latent.shape[2]) * SOUND_PER_FRAME)
        noise = _hashed_noise(timestep, rows, self.denoiser_config["audio_in_channels"])
        velocity: Tensor = denoiser(
            video=self.as_patches(latent),
            # A latent of zeros stands for silence, as in ai-toolkit's training.
            sound=noise * sound_level[:, None, None],
            text=inputs["text"],
            times=1 - torch.stack([level, sound_level], dim=1),
            text_mask=inputs.get("text_mask"),
        )
        return self.from_patches(-velocity.to(latent.dtype))

    def as_patches(self, latent: Tensor) -> Tensor:
        """Rearrange latents as `B, frames, rows, columns, patch`."""
        return functional.pixel_unshuffle(latent.transpose(1, 2), self.patch).permute(0, 1, 3, 4, 2)

    def from_patches(self, patches: Tensor) -> Tensor:
        return functional.pixel_shuffle(patches.permute(0, 1, 4, 2, 3), self.patch).transpose(1, 2)


def as_vae_pixels(pixels: Tensor) -> Tensor:
    pixels = pixels.float()
    mean, deviation = pixels.new_tensor(_PIXEL_STATISTICS).view(2, -1, 1, 1, 1)
    return pixels.add(1).div(2).sub(mean).div(deviation)


def from_vae_pixels(pixels: Tensor) -> Tensor:
    """Undo `as_vae_pixels`, in place."""
    mean, deviation = pixels.new_tensor(_PIXEL_STATISTICS).view(2, -1, 1, 1, 1)
    return pixels.mul_(2 * deviation).add_(2 * mean - 1)


def _hashed_noise(timestep: Tensor, rows: int, width: int) -> Tensor:
    """Make normal noise from the timestep alone, so that graphs and resumed runs repeat it."""
    count = rows * width
    bits = timestep.round().long()[:, None] * count + torch.arange(count, device=timestep.device)
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    # Box and Muller's transform, of the two halves of the bits.
    radius, turn = ((half + 0.5) / 2**16 for half in (bits >> 16, bits & 0xFFFF))
    return ((-2 * radius.log()).sqrt() * (math.tau * turn).cos()).view(-1, rows, width)


def _forward(
    model: Any, video: Tensor, sound: Tensor, text: Tensor, times: Tensor, text_mask: Tensor | None
) -> Tensor:
    output: Tensor = model.proj_out(video_features(model, video, sound, text, times, text_mask))
    return output.view(video.shape)


FAMILY = MiniMaxH3
