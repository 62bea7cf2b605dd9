"""Describes pictures in sentences, with SmolVLM on onnxruntime."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from impasto.captioning.describing import Answer, Question
from impasto.captioning.models import PROSE_GRAPHS, DamagedModel, WrongModel
from impasto.captioning.runtime import Array, Graph, Runtime
from impasto_system.errors import Refused

_IMAGE, _FRAME, _END = "<image>", "<fake_token_around_image>", "<end_of_utterance>"
_PAST = "past_key_values."


class OnnxDescriber:
    # Each decoding step reads all the weights whatever the batch size, so batching is nearly free.
    batch_size = 8
    most_frames, is_small = 1, True

    def __init__(self, runtime: Runtime, folder: Path, graphs: Path, title: str) -> None:
        self.title = title
        self._tokenizer = _read_tokenizer(folder)
        self._vision, self._embed, self._decoder = (runtime.load(graphs / n) for n in PROSE_GRAPHS)
        self._past = [port for port in self._decoder.inputs if port.name.startswith(_PAST)]
        past_names = [port.name for port in self._past]
        _require_inputs(self._vision, "pixel_values", "pixel_attention_mask")
        _require_inputs(self._embed, "input_ids")
        _require_inputs(
            self._decoder, "inputs_embeds", "attention_mask", "position_ids", *past_names
        )
        if not self._past or len(self._decoder.outputs) != 1 + len(self._past):
            raise WrongModel(graphs, "prose", "its decoder has no key-value cache")
        pixels = next(port for port in self._vision.inputs if port.name == "pixel_values")
        self._tile = pixels.shape[-1] or 512
        self.side = 4 * self._tile

    def prepare(self, picture: Image.Image) -> Array:
        """Resize as the stock processor does, but without tiling, which takes 13 times as long."""
        sides = (max(1, int(self.side / (max(picture.size) / side))) for side in picture.size)
        width, height = (side + side % 2 for side in sides)
        picture = picture.resize((width, height), Image.Resampling.LANCZOS)
        picture = picture.resize((self._tile, self._tile), Image.Resampling.LANCZOS)
        return np.asarray(picture, np.float32).transpose(2, 0, 1) / 127.5 - 1

    def describe(self, questions: Sequence[Question], most_tokens: int) -> list[Answer]:
        (instruction,) = {question.text for question in questions}
        if any(map(self._tokenizer.token_to_id, re.findall(r"<.+?>", instruction))):
            raise Refused("The instruction holds one of the model's <markers>.", "Take it out.")
        pictures = [question.frames[0] for question in questions]
        answers = self.generate(pictures, instruction, most_tokens)
        return [Answer(self._tokenizer.decode(each), len(each) == most_tokens) for each in answers]

    def generate(
        self, pictures: Sequence[Array], instruction: str, most_tokens: int
    ) -> list[list[int]]:
        """Decode greedily. All prompts have one length, so no padding. Finished rows drop out."""
        end = self._tokenizer.token_to_id(_END)
        answers: list[list[int]] = [[] for _ in pictures]
        rows = np.arange(len(pictures))
        embeddings = self._prompts(pictures, instruction)
        cache = [np.zeros((len(rows), p.shape[1] or 1, 0, p.shape[3] or 1)) for p in self._past]
        for _ in range(most_tokens):
            tokens, cache = self._step(embeddings, cache)
            if not (going := tokens != end).all():
                rows, tokens, cache = rows[going], tokens[going], [part[going] for part in cache]
            if not len(rows):
                break
            for row, token in zip(rows, tokens, strict=True):
                answers[row].append(int(token))
            embeddings = self._embed.run_on(tokens[:, None])
        return answers

    def _prompts(self, pictures: Sequence[Array], instruction: str) -> Array:
        features = np.concatenate([self._features(picture) for picture in pictures])
        picture = f"{_FRAME}<global-img>{_IMAGE * features.shape[1]}{_FRAME}"
        prompt = f"<|im_start|>User:{picture}{instruction}{_END}\nAssistant:"
        tokens = np.array(self._tokenizer.encode(prompt, add_special_tokens=False).ids)
        embeddings = self._embed.run_on(tokens[None]).repeat(len(pictures), axis=0)
        embeddings[:, tokens == self._tokenizer.token_to_id(_IMAGE)] = features
        return embeddings

    def _features(self, pixels: Array) -> Array:
        values = {
            "pixel_values": pixels[None, None],
            "pixel_attention_mask": np.ones((1, 1, self._tile, self._tile), bool),
        }
        return self._vision.run(values)[0]

    def _step(self, embeddings: Array, cache: list[Array]) -> tuple[Array, list[Array]]:
        (count, new, _), seen = embeddings.shape, cache[0].shape[2]
        values = {
            "inputs_embeds": embeddings,
            "attention_mask": np.ones((count, seen + new), np.int64),
            "position_ids": np.tile(np.arange(seen, seen + new), (count, 1)),
        }
        past = {port.name: part for port, part in zip(self._past, cache, strict=True)}
        logits, *cache = self._decoder.run(values | past)
        return logits[:, -1].argmax(axis=-1), cache


def _read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_buffer(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedModel(path) from error
    if None in map(tokenizer.token_to_id, (_IMAGE, _FRAME, _END)):
        raise WrongModel(folder, "prose", "its tokenizer has no markers for pictures")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _require_inputs(graph: Graph, needed: str, *optional: str) -> None:
    names = {port.name for port in graph.inputs}
    if needed not in names or not names <= {needed, *optional}:
        raise WrongModel(graph.path.parent, "prose", f"{graph.takes()}, not {needed}")
