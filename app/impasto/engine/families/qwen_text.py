"""The chat templates that wrap a caption for a Qwen text encoder."""

from typing import Any

import torch

from impasto.engine.families.base import Family, TextParts

# Qwen-Image and Krea 2 were trained on these very words. Their denoisers never see the opening.
_DESCRIBE = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
)
_EDIT = (
    "Describe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. "
    "Generate a new image that meets the user's requirements while maintaining consistency with "
    "the original input where appropriate."
)
CAPTION_OPENING, EDIT_OPENING = (
    f"<|im_start|>system\n{task}<|im_end|>\n<|im_start|>user\n" for task in (_DESCRIBE, _EDIT)
)
CLOSING = "<|im_end|>\n<|im_start|>assistant\n"

# The tokens of a short caption, for trials.
SHORT_CAPTION = 64


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, verbose=False).input_ids)


class Qwen3Family(Family):
    """A family that gives Qwen3 the caption as a user's turn, in the tokenizer's own template."""

    def hidden_states(
        self, parts: TextParts, caption: str, *, thinking: bool, padded: bool
    ) -> tuple[torch.Tensor, ...]:
        """Return the embeddings and then each layer's output, as `1, tokens, width`."""
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        tokens = tokenizer(
            _prompt(tokenizer, caption, thinking),
            padding="max_length" if padded else False,
            max_length=self.caption_tokens,
            truncation=True,
            return_tensors="pt",
        ).to(encoder.device)
        # Skip the LM head, which would score the whole vocabulary at every token.
        output = encoder.base_model(
            tokens.input_ids, tokens.attention_mask, output_hidden_states=True, use_cache=False
        )
        return tuple(output.hidden_states)

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        # The end of the template is lost before any of the caption is.
        opening = _prompt(tokenizers["tokenizer"], "\0", thinking=True).partition("\0")[0]
        return super().tokens_cut(tokenizers, opening + caption)


def _prompt(tokenizer: Any, caption: str, thinking: bool) -> str:
    chat = [{"role": "user", "content": caption}]
    prompt: str = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinking
    )
    return prompt
