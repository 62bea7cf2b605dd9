"""Describes pictures with a model on an OpenAI-compatible server, such as Ollama or llama.cpp."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from impasto.captioning.describing import CLIP_FRAMES, Answer, Question, require_sight
from impasto.captioning.destination import Destination
from impasto.captioning.server_client import Rejected, ServerClient
from impasto.captioning.tidying import without_reasoning
from impasto_system.errors import Refused
from impasto_system.worker import Caller

# Reasoning counts against `max_tokens`, and servers have no common way to turn it off.
_REASONING_TOKENS = 3000
_MOST_LISTED = 12
_USE_VISION = "Choose a vision model, such as qwen3-vl. llama.cpp also needs its mmproj file."


class ServerDescriber:
    side, batch_size = 1024, 1

    def __init__(
        self, destination: Destination, key: str | None, may_upload: bool, caller: Caller
    ) -> None:
        destination.require_consent(may_upload)
        self._client, self._caller = (
            ServerClient(destination, key, caller, caller.cancelled),
            caller,
        )
        self.destination = replace(destination, model=destination.model or self._only_model())
        self.destination.require_consent(may_upload)
        self.title, self.is_small = str(self.destination.model), self.destination.is_small
        self.most_frames = 1 if self.is_small else CLIP_FRAMES
        self._spare_tokens, self._is_testing = 0, False
        self._test()

    def prepare(self, picture: Image.Image) -> str:
        """Encode the pixels alone, as JPEG: LM Studio and llama.cpp do not read WebP."""
        file = io.BytesIO()
        # A new image, since Pillow would carry over the original's comment.
        Image.frombytes("RGB", picture.size, picture.tobytes()).save(file, "JPEG", quality=92)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

    def describe(self, questions: Sequence[Question], most_tokens: int) -> list[Answer]:
        return [self._answer(question, most_tokens) for question in questions]

    def _answer(self, question: Question, most_tokens: int) -> Answer:
        try:
            return self._ask(question, most_tokens)
        except Rejected as error:
            if self._is_testing:
                raise
            if question.frames[1:] and "only supports one image" in error.cause:  # From Ollama.
                self.most_frames = 1
                return self._answer(question._replace(frames=question.frames[:1]), most_tokens)
            # If the server still passes, the fault is this picture's, and the job can go on.
            self._test()
            return Answer("", problem=error.cause)

    def _ask(self, question: Question, most_tokens: int) -> Answer:
        images = [{"type": "image_url", "image_url": {"url": url}} for url in question.frames]
        content = [*images, {"type": "text", "text": question.text}]
        choice = self._client.complete(
            {
                "model": self.destination.model,
                "messages": [{"role": "user", "content": content}],
                "max_tokens": most_tokens + self._spare_tokens,
                "temperature": 0.2,
                "seed": 0,
                "stream": False,
            }
        )
        message, ending = choice["message"], choice.get("finish_reason")
        if message.get("refusal") or ending == "content_filter":
            return Answer("", problem="The server declined to describe it.")
        text = self._client.without_key(_text_of(message.get("content")))
        reasons = message.get("reasoning") or message.get("reasoning_content")
        if ending == "length" and (reasons or without_reasoning(text) != text):
            if not self._spare_tokens:
                self._spare_tokens = _REASONING_TOKENS
                self._caller.notice(f"{self.title} reasons before it answers, which is slow.")
                return self._ask(question, most_tokens)
            if not without_reasoning(text).strip():
                return Answer("", problem="The model was still reasoning when it was cut off.")
        return Answer(text, ending == "length")

    def _test(self) -> None:
        self._is_testing = True
        try:
            require_sight(self, _USE_VISION)
        except Rejected as error:
            if error.status == 404:
                raise Refused(error.cause, _choose_among(self._client.models())) from error
            if any(word in error.cause.lower() for word in ("image", "vision", "multimodal")):
                raise Refused(error.cause, _USE_VISION) from error
            raise
        finally:
            self._is_testing = False

    def _only_model(self) -> str:
        if len(models := self._client.models()) != 1:
            raise Refused("No model was named for the server.", _choose_among(models))
        return models[0]


def _choose_among(models: Sequence[str]) -> str:
    if not models:
        return "It has no model yet. Download a vision model in it, such as qwen3-vl."
    more = ", and more" if models[_MOST_LISTED:] else ""
    return f"Name one of its models: {', '.join(models[:_MOST_LISTED])}{more}."


def _text_of(content: Any) -> str:
    """Read a message's content, which is a string, a list of parts, or null."""
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case list(parts):
            return "".join(map(_text_of, parts))
    return ""
