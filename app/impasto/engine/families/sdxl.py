"""Stable Diffusion XL."""

import torch
from torch.nn.functional import pad

from impasto.dataset.examples.buckets import Framing
from impasto.engine.families import clip
from impasto.engine.families.base import TextParts
from impasto.engine.families.sd15 import Sd15
from impasto.engine.tensors import Tensors


class Sdxl(Sd15):
    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        first = clip.encode(parts, caption, self.caption_tokens)
        second = clip.encode(parts, caption, self.caption_tokens, "_2")
        states = [output.hidden_states[-2].flatten(0, 1) for output in (first, second)]
        # The tokenizers split "!" differently, so one can need a chunk more than the other.
        length = max(map(len, states))
        text = torch.cat([pad(state, (0, 0, 0, length - len(state))) for state in states], dim=-1)
        return {"text": text, "pooled": second.text_embeds[0]}

    def read_tokens(self, encoders: TextParts, tokens: torch.Tensor) -> Tensors:
        first = clip.read(encoders["text_encoder"], tokens[..., 0])
        second = clip.read(encoders["text_encoder_2"], tokens[..., 1])
        return {
            "text": torch.cat([first.last_but_one, second.last_but_one], dim=-1),
            "pooled": encoders["text_encoder_2"].text_projection(second.summary),
        }

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        pooled = self.model.config("text_encoder_2")["projection_dim"]
        return super().text_shapes() | {"pooled": (pooled,)}

    def unconditional(self, empty_caption: Tensors) -> Tensors:
        if self.model.index.get("force_zeros_for_empty_prompt", True):
            return {name: torch.zeros_like(tensor) for name, tensor in empty_caption.items()}
        return empty_caption

    def picture_conditioning(self, framing: Framing) -> Tensors:
        # The model wants height before width, and top before left.
        values = [*framing.source[::-1], *framing.crop[::-1], *framing.bucket[::-1]]
        return {"time_ids": torch.tensor(values, dtype=torch.float32)}

    def added_conditions(self, inputs: Tensors) -> Tensors:
        return {"text_embeds": inputs["pooled"], "time_ids": inputs["time_ids"]}


FAMILY = Sdxl
