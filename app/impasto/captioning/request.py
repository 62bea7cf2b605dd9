"""What a caption or mask job is asked to do."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, SecretStr, field_validator

from impasto.captioning.instructions import (
    Form,
    Length,
    known_purposes,
    usual_instruction,
    usual_length,
)
from impasto.captioning.models import Kind
from impasto.dataset.editing.subjects import Which

Captioner = Literal["prose", "tags"]
Library = Literal["onnxruntime", "transformers"]
# What happens to a picture that has a caption already. "missing" leaves it alone.
Mode = Literal["missing", "replace", "prepend", "append"]

LONGEST_INSTRUCTION = 2000
GENERAL_THRESHOLD = 0.35
CHARACTER_THRESHOLD = 0.85


class _Request(BaseModel, frozen=True, extra="forbid"):
    folder: Path
    # As in `Item.name`: below the folder, with forward slashes. None means all pictures.
    files: tuple[str, ...] | None = None
    # A name from `known_models`, a folder, an ONNX file or a Hugging Face id. None is the default.
    # With a server, it is that server's name for the model.
    model: str | None = None
    # As in a run's settings. None is the best that is set up.
    backend: str | None = None
    gpu: int | None = None
    cpu: bool = False
    # As in `data.folders.caption_extension`.
    caption_extension: str | None = None
    # Jobs with the same `journal.new_group` are undone together.
    undo_group: str = ""


class CaptionRequest(_Request, frozen=True):
    captioner: Captioner = "prose"
    mode: Mode = "missing"
    trigger: str = ""
    # Whether the folder has `before` pictures, so that its captions are instructions.
    holds_edits: bool = False

    # As in `train.purpose`: what the captions leave out. With None, they describe everything.
    purpose: str | None = None
    # The model to be trained, as in `model.source`, or its family. It decides form and length.
    base_model: str | None = None

    # With None, these two follow from the purpose, the base model and the captioner.
    length: Length | None = None
    instruction: str | None = Field(None, max_length=LONGEST_INSTRUCTION)
    # Only SmolVLM runs on either, and it takes onnxruntime unless this says otherwise.
    library: Library | None = None

    # The base URL of an OpenAI-compatible server.
    server: str | None = None
    # None takes it from the environment. No dump of a request holds it.
    key: SecretStr | None = Field(None, exclude=True)
    # Whether pictures may go to a server that is not on this machine.
    may_upload: bool = False

    threshold: float = Field(GENERAL_THRESHOLD, gt=0, le=1)
    character_threshold: float = Field(CHARACTER_THRESHOLD, gt=0, le=1)
    # Tags never to write. A * stands for any text.
    blocked: tuple[str, ...] = ()

    @property
    def kind(self) -> Kind:
        return self.captioner

    @field_validator("purpose")
    @classmethod
    def _is_known(cls, purpose: str | None) -> str | None:
        if purpose not in (None, *known_purposes()):
            raise ValueError(f"It is one of {', '.join(known_purposes())}")
        return purpose

    def asking(self, form: Form | None, is_small: bool) -> tuple[Length, str]:
        """Return the length and the instruction in use."""
        length = self.length or usual_length(form, is_small)
        own = (self.instruction or "").strip()
        return length, own or usual_instruction(self.purpose, form, length, is_small)


class MaskRequest(_Request, frozen=True):
    mode: Literal["missing", "replace"] = "missing"
    # As in `data.folders.masks`. A picture with a mask in this folder does not count as missing.
    masks: Path | None = None
    # Of several that do not touch.
    subject: Which = "all"

    @property
    def kind(self) -> Kind:
        return "mask"


Request = CaptionRequest | MaskRequest


class Assignment(NamedTuple):
    """What a worker is told besides the request. It may differ when a job is resumed."""

    model: str | None
    title: str
    device: str
    cpu_because: str | None
    key: str | None
