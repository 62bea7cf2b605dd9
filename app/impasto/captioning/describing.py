"""The interface of a model that answers questions about pictures, wherever it runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from PIL import Image

from impasto.captioning.instructions import for_frames
from impasto.captioning.tidying import without_reasoning
from impasto_system.errors import ImpastoError

# How many frames of a clip are shown to a model that takes several.
CLIP_FRAMES = 4
_TEST_COLOURS = {"green": (0, 160, 0), "red": (230, 0, 0)}
_TEST_QUESTION = "What color is this image? Answer in English, in one word."
_TEST_TOKENS = 48


class Question(NamedTuple):
    # One picture, or a clip's frames in order, each from `Describer.prepare`.
    frames: Sequence[Any]
    instruction: str
    is_clip: bool = False

    @property
    def text(self) -> str:
        return for_frames(self.instruction, len(self.frames))


class Answer(NamedTuple):
    text: str
    is_cut_off: bool = False
    # Why there is no text, if the fault is this picture's alone.
    problem: str | None = None


class Describer(Protocol):
    title: str
    # The longest side that it makes use of.
    side: int
    batch_size: int
    most_frames: int
    # A small model follows only the plainest instruction.
    is_small: bool

    def prepare(self, picture: Image.Image) -> Any:
        """Turn a picture into the model's input. Several threads call this."""

    def describe(self, questions: Sequence[Question], most_tokens: int) -> list[Answer]: ...


def require_sight(describer: Describer, advice: str) -> None:
    """Refuse a model that cannot name a colour, since it would invent every caption.

    A server may drop the pictures for a text-only model, and a faulty GPU may compute noise.
    """
    pictures = (Image.new("RGB", (224, 224), colour) for colour in _TEST_COLOURS.values())
    questions = [Question([describer.prepare(picture)], _TEST_QUESTION) for picture in pictures]
    answers = describer.describe(questions, _TEST_TOKENS)
    for colour, answer in zip(_TEST_COLOURS, answers, strict=True):
        said = " ".join(without_reasoning(answer.text).split())
        if colour not in said.lower():
            what = f'it answered "{said[:100]}".' if said else "it gave no answer."
            what = answer.problem or f"Asked for the colour of a {colour} picture, {what}"
            raise ImpastoError(f"{describer.title} does not see pictures. {what}", advice)
