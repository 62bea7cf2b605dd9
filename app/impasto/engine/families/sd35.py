"""Stable Diffusion 3.5."""

from functools import cached_property
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import nn
from torch.nn.functional import pad

from impasto.engine.families import clip
from impasto.engine.families.base import Family, TextParts, tokens_beyond
from impasto.engine.tensors import Tensors
from impasto.engine.training.noise import Flow, NoiseProcess

_CLIP_TOKENS, _T5_TOKENS = 77, 256


class _Sd3Flow(Flow):
    """Samples on the scheduler's own levels, which end nearer the picture than FLUX's."""

    def scheduler(self, steps: int, shape: torch.Size) -> Any:
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._config)
        scheduler.set_timesteps(steps, mu=self._log_shift(shape))
        return scheduler


class Sd35(Family):
    encoding_version = 2
    block_classes = ("JointTransformerBlock",)
    adapted_layers = r"transformer_blocks\.\d+\.(attn2?|ff|ff_context)\..*"
    patch = 2

    def adapter_targets(self, denoiser: nn.Module) -> list[str]:
        # The last block discards its text tokens, so their queries could learn nothing.
        last = len(self.blocks(denoiser)) - 1
        unused = f"transformer_blocks.{last}.attn.add_q_proj"
        return [name for name in super().adapter_targets(denoiser) if name != unused]

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """The two CLIPs read the caption's beginning, side by side. T5's tokens follow theirs."""
        clips = [
            clip.encode_chunks(parts[f"tokenizer{end}"], parts[f"text_encoder{end}"], caption)
            for end in ("", "_2")
        ]
        t5 = parts["text_encoder_3"]
        tokens = parts["tokenizer_3"](
            caption, padding="max_length", max_length=_T5_TOKENS, truncation=True
        )
        wide = t5(torch.tensor([tokens.input_ids], device=t5.device)).last_hidden_state[0]
        narrow = torch.cat([each.hidden_states[-2][0] for each in clips], dim=-1)
        # Stability's code and ComfyUI never apply a projection that CLIP-L's file may have.
        first = clips[0].text_embeds[0]
        if "text_encoder" in self.model.parts:
            ids = clip.chunks(parts["tokenizer"], caption)[0]
            first = clips[0].last_hidden_state[0, ids.argmax()]
        return {
            "text": torch.cat([pad(narrow, (0, wide.shape[1] - narrow.shape[1])), wide]),
            "pooled": torch.cat([first, clips[1].text_embeds[0]]),
        }

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.model.config("transformer")
        return {
            "text": (_CLIP_TOKENS + _T5_TOKENS, config["joint_attention_dim"]),
            "pooled": (config["pooled_projection_dim"],),
        }

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        return tokens_beyond(_T5_TOKENS, tokenizers["tokenizer_3"], caption)

    @cached_property
    def process(self) -> NoiseProcess:
        return _Sd3Flow(self.model.config("scheduler"), self.settings.noise, self.patch)

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        prediction: torch.Tensor = denoiser(
            hidden_states=inputs["noisy"][:, :, 0],
            timestep=inputs["timestep"],
            encoder_hidden_states=inputs["text"],
            pooled_projections=inputs["pooled"],
        ).sample
        return prediction.unsqueeze(2)


FAMILY = Sd35
