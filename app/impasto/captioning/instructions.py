"""What a captioner is asked, by what the LoRA is to learn and by what its base model reads."""

import functools
import re
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from impasto.models.lookup import sketch_model
from impasto.models.names import model_name
from impasto.models.specs import family_specs
from impasto.settings.schema import ModelSettings
from impasto_resources import RESOURCES

Length = Literal["short", "detailed"]
# The kind of caption that a base model was trained on. Only a tagger writes real booru tags, so
# any other captioner writes phrases for those.
Form = Literal["sentences", "phrases", "tags"]

MOST_TOKENS: dict[Length, int] = {"short": 64, "detailed": 192}


class _Purpose(BaseModel):
    asks: str
    blocked_tags: tuple[str, ...] = ()


class _Table(BaseModel):
    plain: dict[Length, str]
    sentences: dict[Length, str]
    phrases: dict[Length, str]
    anything: str
    manner: str
    clip: str
    phrase_families: list[str]
    tag_families: list[str]
    tag_models: str
    purposes: dict[str, _Purpose]


@functools.cache
def _table() -> _Table:
    text = (RESOURCES / "captioning" / "instructions.toml").read_text("utf-8")
    return _Table.model_validate(tomllib.loads(text))


def form_for(base_model: str | None) -> Form | None:
    """Tell what a base model reads. It is a family's name, or as in `model.source`."""
    if not base_model:
        return None
    table = _table()
    spec = family_specs().get(base_model) or sketch_model(base_model, ModelSettings()).spec
    if spec.name in table.phrase_families:
        is_tagged = re.search(table.tag_models, model_name(Path(base_model)), re.IGNORECASE)
        return "tags" if is_tagged else "phrases"
    return "tags" if spec.name in table.tag_families else "sentences"


def usual_length(form: Form | None, is_small: bool) -> Length:
    # The longer a small model writes, the more it invents.
    return "detailed" if form == "sentences" and not is_small else "short"


def usual_instruction(
    purpose: str | None, form: Form | None, length: Length, is_small: bool
) -> str:
    table = _table()
    if is_small:
        return table.plain[length]
    opening = table.phrases if form in ("phrases", "tags") else table.sentences
    asks = table.purposes[purpose].asks if purpose else table.anything
    return f"{opening[length]} {asks} {table.manner}"


def for_frames(instruction: str, count: int) -> str:
    return f"{_table().clip.format(count=count)} {instruction}" if count > 1 else instruction


def known_purposes() -> list[str]:
    return list(_table().purposes)


def blocked_tags(purpose: str | None) -> tuple[str, ...]:
    """Return the tags that name what is to be learned."""
    return _table().purposes[purpose].blocked_tags if purpose else ()
