"""Chooses the training photo to show beside each of a bench's prompts."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.parts import Part
from impasto.runs.folder import RunFolder
from impasto.runs.starting.provenance import read_pictures
from impasto.runs.testbench.grid import Column
from impasto_system.errors import Refused


class Photo(NamedTuple):
    file: Path
    # The crop that was trained on, if any.
    part: Part | None


def photos_beside(columns: Sequence[Column]) -> list[Photo]:
    """Return one of the first run's photos for each row of a grid, or [] if there is none."""
    run = next((run for column in columns if (run := column.variant.run)), None)
    return photos_for(RunFolder(run), [cell.prompt for cell in columns[0].cells]) if run else []


def photos_for(run: RunFolder, prompts: Sequence[str]) -> list[Photo]:
    """Return the photo whose caption is most like each prompt, or [] if none is left."""
    captions: dict[Photo, set[str]] = {}
    with contextlib.suppress(Refused):
        folders = run.settings().data.folders
        captions = {
            Photo(folders[each.folder].path / each.path, each.part): _words(each.caption)
            for each in read_pictures(run) or ()
            if not (each.regularisation or is_clip(each.path)) and each.folder < len(folders)
        }

    # Only the likeliest photos are looked for, since a run may have thousands.
    is_there = functools.cache(os.path.isfile)

    @functools.cache
    def nearest(prompt: str) -> Photo | None:
        words = _words(prompt)
        ranked = sorted(captions, key=lambda photo: -len(captions[photo] & words))
        return next((photo for photo in ranked if is_there(photo.file)), None)

    return list(filter(None, map(nearest, prompts)))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
