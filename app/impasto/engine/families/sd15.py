"""Stable Diffusion 1.5."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from impasto.engine.families import clip
from impasto.engine.families.base import Family, TextParts
from impasto.engine.families.unet_block import make_blocks_lean
from impasto.engine.tensors import Tensors


class Sd15(Family):
    block_classes = ("ResnetBlock2D", "BasicTransformerBlock")

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        output = clip.encode(parts, caption, self.caption_tokens)
        state = output.hidden_states[-self.settings.model.clip_skip]
        return {"text": clip.tower(parts["text_encoder"]).final_layer_norm(state).flatten(0, 1)}

    def tokenise(self, tokenizers: TextParts, caption: str) -> torch.Tensor:
        columns = [clip.chunks(each, caption, self.caption_tokens) for each in tokenizers.values()]
        return pad_sequence([column.flatten() + 1 for column in columns])

    def read_tokens(self, encoders: TextParts, tokens: torch.Tensor) -> Tensors:
        skip = self.settings.model.clip_skip
        return {"text": clip.read(encoders["text_encoder"], tokens[..., 0], skip).last}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"text": (clip.WINDOW, self.denoiser_config["cross_attention_dim"])}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        return clip.tokens_cut(tokenizers["tokenizer"], caption, self.caption_tokens)

    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        if not vars(denoiser).get("is_lean"):
            make_blocks_lean(denoiser)
            denoiser.is_lean = True
        prediction: torch.Tensor = denoiser(
            inputs["noisy"][:, :, 0],
            inputs["timestep"],
            inputs["text"],
            encoder_attention_mask=inputs.get("text_mask"),
            added_cond_kwargs=self.added_conditions(inputs),
        ).sample
        return prediction.unsqueeze(2)

    def added_conditions(self, inputs: Tensors) -> Tensors | None:
        return None


FAMILY = Sd15
