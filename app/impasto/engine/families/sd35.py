"""Stable Diffusion 3.5."""

from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import nn
from torch.nn.functional import pad

from impasto.engine.families import clip
from impasto.engine.families.base import Family, TextParts
from impasto.engine.tensors import Tensors
from impasto.engine.training.noise import Flow


class _Sd3Flow(Flow):
    """A flow sampled on the scheduler's own sigmas, which end at lower noise than FLUX's."""

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._config)
        scheduler.set_timesteps(steps, mu=self._log_shift(shape))
        return scheduler


class Sd35(Family):
    encoding_version = 2
    block_classes = ("JointTransformerBlock",)
    patch = 2
    caption_tokenizer = "tokenizer_3"
    flow_class = _Sd3Flow

    def adapter_targets(self, denoiser: nn.Module) -> list[str]:
        # The last block discards its text tokens, so their queries could learn nothing.
        last = len(self.blocks(denoiser)) - 1
        unused = f"transformer_blocks.{last}.attn.add_q_proj"
        return [name for name in super().adapter_targets(denoiser) if name != unused]

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Join both CLIPs' states of the first chunk by width, and append T5's tokens."""
        clips = [clip.encode(parts, caption, self.caption_tokens, end) for end in ("", "_2")]
        t5 = parts["text_encoder_3"]
        tokens = self.caption_ids(parts["tokenizer_3"], caption, t5.device, padding="max_length")
        of_t5 = t5(tokens).last_hidden_state[0]
        of_clips = torch.cat([each.hidden_states[-2][0] for each in clips], dim=-1)
        # Stability's code and ComfyUI never apply a projection that CLIP-L's file may have.
        first = clips[0].text_embeds[0]
        if "text_encoder" in self.model.parts:
            ids = clip.chunks(parts["tokenizer"], caption, self.caption_tokens)[0]
            first = clips[0].last_hidden_state[0, ids.argmax()]
        return {
            "text": torch.cat([pad(of_clips, (0, of_t5.shape[1] - of_clips.shape[1])), of_t5]),
            "pooled": torch.cat([first, clips[1].text_embeds[0]]),
        }

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.denoiser_config
        return {
            "text": (clip.WINDOW + self.caption_tokens, config["joint_attention_dim"]),
            "pooled": (config["pooled_projection_dim"],),
        }

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        prediction: torch.Tensor = denoiser(
            hidden_states=inputs["noisy"][:, :, 0],
            timestep=inputs["timestep"],
            encoder_hidden_states=inputs["text"],
            pooled_projections=inputs["pooled"],
        ).sample
        return prediction.unsqueeze(2)


FAMILY = Sd35
