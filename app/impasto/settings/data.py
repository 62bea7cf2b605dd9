"""The `data` table of the settings: which pictures are trained, and how they are read."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from impasto.settings.values import FilePath, Number, Table, Whole, listed, setting

CaptionLines = Literal["join", "first", "random"]
MaskSource = Literal["auto", "alpha", "off"]
MAX_REPEATS = 10_000
EXTENSION = r"\.?[a-zA-Z0-9][\w.-]*"


class DataFolder(Table):
    path: FilePath = Field(description="A folder of pictures, read to any depth.")
    repeats: Whole = setting(
        1,
        "How often each picture is seen per epoch; a 10_name folder multiplies it.",
        ge=1,
        le=MAX_REPEATS,
    )
    trigger: str | None = setting(None, "A trigger word for this folder, in place of data.trigger.")
    masks: FilePath | None = setting(
        None, "A folder of masks named like the pictures. A relative one starts at `path`."
    )
    before: FilePath | None = setting(
        None,
        "Edit training: a folder of the pictures before the edit, named like those in `path`, "
        "whose captions are the instructions. A relative one starts at `path`.",
    )
    regularisation: bool = setting(
        False, "These pictures show what the model should go on knowing. They get no trigger word."
    )
    caption_extension: str | None = setting(
        None, "Caption files that end so, such as .tags, come before .txt and .caption."
    )

    @field_validator("caption_extension")
    @classmethod
    def _is_an_extension(cls, written: str | None) -> str | None:
        if written is not None and not re.fullmatch(EXTENSION, written):
            raise ValueError("it must be a file's extension, such as .caption")
        return written and "." + written.lower().removeprefix(".")


class DataSettings(Table):
    folders: tuple[DataFolder, ...] = setting((), "The folders of pictures to learn from.")
    trigger: str = setting(
        "", "The word that calls up what was learned. Put first in captions that lack it."
    )
    resolution: Whole | None = setting(
        None, "Pictures are scaled to about this many pixels squared.", ge=32, le=4096
    )
    extra_resolutions: Annotated[
        tuple[Annotated[Whole, Field(ge=32, le=4096)], ...], BeforeValidator(listed)
    ] = setting((), "Lower resolutions at which every picture is trained as well.")
    frames: Whole | None = setting(
        None, "Video models: the most frames taken from a clip, 4n + 1.", ge=1, le=257
    )
    fps: Number | None = setting(
        None, "Video models: clips are retimed to this many frames a second.", ge=1, le=120
    )
    upscale: bool = setting(
        False, "Enlarge small pictures to the resolution, in place of training them at their size."
    )
    flip: bool = setting(False, "Mirror pictures at random. Bad for text and for faces.")
    caption_dropout: Number = setting(
        0.0, "The share of samples trained with no caption.", ge=0, le=1
    )
    caption_lines: CaptionLines = setting(
        "join", "For a caption of several lines: join them, take the first, or take one at random."
    )
    shuffle_tags: bool = setting(False, "Shuffle a caption's comma-separated tags.")
    keep_tags: Whole = setting(
        0, "Leading tags that are never shuffled. A leading trigger word always stays.", ge=0
    )
    tag_orders: Whole = setting(
        4, "Shuffled orders kept per caption. Each is encoded once and cached.", ge=1, le=64
    )
    masks: MaskSource = setting(
        "auto", "auto: mask files, where they exist. alpha: the pictures' transparency. off: none."
    )
    unmasked_weight: Number = setting(
        0.1, "How much the black part of a mask still counts. 0 ignores it.", ge=0, le=1
    )

    @field_validator("folders", mode="before")
    @classmethod
    def _paths_are_folders(cls, value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": entry} if isinstance(entry, str | Path) else entry for entry in entries]
