"""Turns questions into a model's tokens and pixels, with processors that need no torchvision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor, AutoTokenizer, Qwen2VLImageProcessorPil

from impasto.captioning.describing import CLIP_FRAMES, Question
from impasto.captioning.vision_language import QWEN_TYPES, VisionLanguageFiles
from impasto.engine.tensors import Tensors
from impasto_system.errors import Refused

_QWEN_IMAGE = "<|image_pad|>"


class Prompts:
    tokenizer: Any
    most_frames = 1

    @staticmethod
    def of(files: VisionLanguageFiles) -> "Prompts":
        is_qwen = files.config["model_type"] in QWEN_TYPES
        return _QwenPrompts(files) if is_qwen else _TemplatePrompts(files)

    @property
    def markers(self) -> dict[int, str]:
        """The special tokens by id. No caption holds one, so any of them ends an answer."""
        added = self.tokenizer.added_tokens_decoder
        return {number: token.content for number, token in added.items() if token.special}

    def batch(self, questions: Sequence[Question]) -> Tensors:
        """Encode questions as one batch, padded on the left, where the model does not write."""
        if any(mark in each.instruction for mark in self.markers.values() for each in questions):
            raise Refused("The instruction holds one of the model's <markers>.", "Take it out.")
        rows = list(map(self._encode, questions))
        per_token = "input_ids", "attention_mask", "mm_token_type_ids"
        return {
            name: pad_sequence([row[name][0] for row in rows], True, padding_side="left")
            if name in per_token
            else torch.cat([row[name] for row in rows])
            for name in rows[0]
        }

    def _encode(self, question: Question) -> Tensors:
        raise NotImplementedError


class _QwenPrompts(Prompts):
    """Qwen's own processor cannot be built without its video half, and an encoder has none."""

    most_frames = CLIP_FRAMES

    def __init__(self, files: VisionLanguageFiles) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(files.folder)
        if files.config["model_type"] == "qwen3_vl":
            self._system = ""
            self._images = Qwen2VLImageProcessorPil(
                patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
            )
        else:
            self._system = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
            self._images = Qwen2VLImageProcessorPil()

    def _encode(self, question: Question) -> Tensors:
        pixels = self._images(list(question.frames), return_tensors="pt")
        counts = (pixels["image_grid_thw"].prod(1) // self._images.merge_size**2).tolist()
        shown = "".join(f"<|vision_start|>{_QWEN_IMAGE * n}<|vision_end|>" for n in counts)
        turn = f"<|im_start|>user\n{shown}{question.text}<|im_end|>\n"
        tokens = self.tokenizer(f"{self._system}{turn}<|im_start|>assistant\n", return_tensors="pt")
        is_image = tokens["input_ids"] == self.tokenizer.convert_tokens_to_ids(_QWEN_IMAGE)
        return {**tokens, **pixels, "mm_token_type_ids": is_image.int()}


class _TemplatePrompts(Prompts):
    def __init__(self, files: VisionLanguageFiles) -> None:
        self._processor = AutoProcessor.from_pretrained(files.folder)
        self.tokenizer = self._processor.tokenizer
        # Tiles take SmolVLM 13 times as long.
        is_tiled = files.config["model_type"] == "idefics3"
        self._options = {"do_image_splitting": False} if is_tiled else {}

    def _encode(self, question: Question) -> Tensors:
        # JoyCaption's template takes plain text and adds the picture itself. Others take parts.
        system = {"role": "system", "content": "You are a helpful image captioner."}
        text = self._render(system, {"role": "user", "content": question.text})
        if str(self._processor.image_token) not in text:
            parts = [{"type": "image"}, {"type": "text", "text": question.text}]
            text = self._render({"role": "user", "content": parts})
        images = list(question.frames)
        return dict(self._processor(images, [text], return_tensors="pt", **self._options))

    def _render(self, *chat: dict[str, Any]) -> str:
        template = self._processor.apply_chat_template
        return str(template(list(chat), tokenize=False, add_generation_prompt=True))
