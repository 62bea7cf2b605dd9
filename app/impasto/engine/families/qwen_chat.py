"""The chat in which Qwen-Image and Krea 2 put a caption to their language models.

The models were trained on these very words. The denoiser never sees the opening's tokens.
"""

from typing import Any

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


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, verbose=False).input_ids)
