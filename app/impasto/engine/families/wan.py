"""Wan 2.1 and 2.2, from text or from a first frame."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from PIL import Image
from torch.nn.functional import pad

from impasto.engine.families.base import TextParts, TokenSplit
from impasto.engine.families.causal_vae import CausalVaeFamily
from impasto.engine.families.wan_transformer import make_lean
from impasto.engine.tensors import Tensors, as_bytes
from impasto.engine.training.noise import Flow, NoiseProcess
from impasto.settings.noise import NoiseSettings
from impasto_system.actions import action
from impasto_system.errors import ImpastoError

_SHORT_CAPTION = 32
# CLIP's 16 x 16 patches, and its class token.
_VISION_TOKENS = 257
# One for each of the frames that share a latent frame.
_MASK_CHANNELS = 4


class Wan(CausalVaeFamily):
    """Wan. The 14B models take a first frame as extra channels; the 5B, as its first latent."""

    encoding_version = 2
    block_classes = ("WanTransformerBlock",)
    patch = 2

    def split_tokens(self, denoiser: Any, split: TokenSplit) -> None:
        make_lean(denoiser, split)

    # Text

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        encoder = parts["text_encoder"]
        tokens = self.caption_ids(parts["tokenizer"], prompt_clean(caption), encoder.device)
        return {"text": encoder(tokens).last_hidden_state[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (_SHORT_CAPTION, self.denoiser_config["text_dim"])}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        return super().tokens_cut(tokenizers, prompt_clean(caption))

    # The first frame

    def _source_entries(self, is_still: bool) -> tuple[str, ...]:
        if not self.continues_first_frames:
            return ()
        if self.model.index.get("expand_timesteps"):
            # Given its only frame, a still would leave nothing to learn, so it gets no source.
            return () if is_still else ("known",)
        return ("condition", "vision") if self.components.vision else ("condition",)

    def encode_source(self, parts: Mapping[str, Any], source: torch.Tensor, frames: int) -> Tensors:
        names = self._source_entries(frames == 1)
        if "condition" not in names:
            return {"known": self.encode_media(parts["vae"], source)[0]} if names else {}
        # The frames to come are grey, and are encoded with the first as one clip.
        latent = self.encode_media(parts["vae"], pad(source, (0, 0, 0, 0, 0, frames - 1)))[0]
        is_given = torch.zeros_like(latent[:_MASK_CHANNELS])
        is_given[:, 0] = 1
        entry = {"condition": torch.cat([is_given, latent])}
        if "vision" in names:
            entry["vision"] = _look_at(parts["image_processor"], parts["image_encoder"], source)
        return entry

    def source_shapes(self, width: int, height: int, frames: int) -> dict[str, tuple[int, ...]]:
        channels, length, *size = self.latent_shape(width, height, frames)
        shapes = {
            "known": (channels, 1, *size),
            "condition": (_MASK_CHANNELS + channels, length, *size),
        }
        if self.components.vision:
            shapes["vision"] = (_VISION_TOKENS, self.denoiser_config["image_dim"])
        return {name: shapes[name] for name in self._source_entries(frames == 1)}

    # Denoising

    @cached_property
    def process(self) -> NoiseProcess:
        return self._flow(self.settings.noise)

    @cached_property
    def _low_noise_process(self) -> NoiseProcess:
        noise = self.settings.noise
        return self._flow(noise.model_copy(update={"shift": noise.low_noise_shift or noise.shift}))

    def _flow(self, noise: NoiseSettings) -> NoiseProcess:
        config = self.model.config("scheduler")
        # The published scheduler is UniPC, which has a name of its own for the shift.
        if "flow_shift" in config:
            steps, shift = config["num_train_timesteps"], config["flow_shift"]
            config = {"num_train_timesteps": steps, "shift": shift}
        return Flow(config, noise, self.patch)

    @cached_property
    def _boundary(self) -> float:
        """The lowest timestep of the high-noise expert."""
        ratio = self.model.index.get("boundary_ratio") if self.components.experts else None
        return float((ratio or 0) * self.model.config("scheduler")["num_train_timesteps"])

    def expert_for(self, timestep: float) -> int:
        return int(timestep < self._boundary and len(self.components.experts) > 1)

    def expert_noise(self, expert: int) -> tuple[NoiseProcess, float, float]:
        if list(self.components.experts)[expert] == "low_noise":
            return self._low_noise_process, 0, self._boundary
        return self.process, self._boundary, math.inf

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        latent, timestep, text = inputs["noisy"], inputs["timestep"], inputs["text"]
        names = self._source_entries(latent.shape[2] == 1)
        if missing := [name for name in names if name not in inputs]:
            raise ImpastoError(
                f"{self.model.spec.title} continues a first frame, but was given none "
                f"(no {' or '.join(missing)}).",
                "If it happens again after the cache is cleared, report it as a bug.",
                action("clear the cache", "cache clear"),
            )
        source = {name: inputs[name].to(latent.dtype) for name in names}
        if "condition" in source:
            latent = torch.cat([latent, source["condition"]], dim=1)
        if "known" in source:
            latent = torch.cat([source["known"], latent[:, :, 1:]], dim=2)
            # Each frame gets a timestep, which is zero for the first: it has no noise.
            timestep = pad(timestep[:, None].expand(-1, latent.shape[2] - 1), (1, 0))
        if "forward" not in vars(denoiser):
            make_lean(denoiser)
        # The model attends to the zeros after the text, so a batch's padding needs no mask.
        velocity: torch.Tensor = denoiser(
            hidden_states=latent,
            timestep=timestep,
            encoder_hidden_states=pad(text, (0, 0, 0, self.caption_tokens - text.shape[1])),
            encoder_hidden_states_image=source.get("vision"),
        )[0]
        return velocity


def _look_at(processor: Any, encoder: Any, source: torch.Tensor) -> torch.Tensor:
    """Return CLIP's penultimate states. Without torchvision, its processor resizes with Pillow."""
    picture = Image.fromarray(as_bytes(source[0, :, 0]).permute(1, 2, 0).cpu().numpy())
    pixels = processor(images=picture, return_tensors="pt").pixel_values
    output = encoder(pixels.to(encoder.device, encoder.dtype), output_hidden_states=True)
    state: torch.Tensor = output.hidden_states[-2][0]
    return state


FAMILY = Wan
