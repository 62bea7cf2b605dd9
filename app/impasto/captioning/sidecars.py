"""Which file a job writes for a picture, and what goes into it."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from PIL import Image

from impasto.captioning.request import CaptionRequest, MaskRequest
from impasto.dataset.captions.text import TRIGGER_PLACEHOLDER, Caption, read_caption, with_trigger
from impasto.dataset.editing.journal import Change
from impasto.dataset.editing.part_lists import read_part_list
from impasto.dataset.editing.subjects import Subjects
from impasto.dataset.folders.masks import mask_path, write_mask
from impasto.dataset.folders.scan import Item
from impasto.dataset.folders.walk import MASK_SUFFIX, caption_file, has_side_file
from impasto.dataset.media.parts import Cut, Part, read_part, turn_of
from impasto.dataset.media.pictures import Size, UnusablePicture, within
from impasto_system.errors import ImpastoError
from impasto_system.text import nfc

# No model trains on a larger mask, and a phone's 200 megapixels would take seconds to write.
_LONGEST_MASK_SIDE = 4096


class NothingFound(ImpastoError):
    """The model had no answer for this picture."""


@dataclass
class Captions:
    noun = "caption"
    request: CaptionRequest
    # How many items each file gives, by its path.
    counts: Mapping[str, int]

    def read(self, item: Item, at_least: Size) -> Image.Image:
        return item.read(at_least)

    def file(self, item: Item) -> Path:
        """Return the caption file to write. With a caption_extension, ignore other extensions."""
        if item.part:
            return item.caption_file
        name, extension = item.caption_name or "", self.request.caption_extension
        is_its_kind = name.lower().endswith(extension or "")
        return caption_file(item.file, name if is_its_kind else None, extension)

    def is_wanted(self, item: Item) -> bool:
        has_one = bool(item.caption.lines) and item.caption_source != "folder"
        # A file's caption still suits its only part, but cannot tell several apart.
        # An edit's instruction holds for all of them.
        is_shared = item.inherits_caption and self.counts[item.path] > 1
        is_shared &= not self.request.holds_edits
        return self.request.mode != "missing" or is_shared or not has_one

    def is_as_scanned(self, item: Item) -> bool:
        file = self.file(item)
        has_appeared = file.name != item.caption_name and file.exists()
        return not has_appeared and item.caption_is_as_listed()

    def write(self, change: Change, item: Item, answer: str | NothingFound) -> None:
        request, file = self.request, self.file(item)
        if isinstance(answer, NothingFound):
            raise answer
        if not answer:
            remedy = "Lower the threshold." if request.captioner == "tags" else "Ask another way."
            raise NothingFound("The model had nothing to say about it.", remedy)
        subject = item.caption.text if item.caption_source == "folder" else ""
        elsewhere = Caption() if subject else item.caption
        old = read_caption(file) if file.exists() else elsewhere
        if old.lines and request.mode in ("prepend", "append"):
            lines = _joined(old, answer, request)
        else:
            # Keep the 10_name folder's subject, which was the trigger word until now.
            lines = (with_trigger(answer, subject),)
        if (trigger := request.trigger.strip()) and TRIGGER_PLACEHOLDER not in lines[0]:
            lines = (with_trigger(lines[0], trigger), *lines[1:])
        if lines != old.lines:
            change.write(file, "".join(f"{line}\n" for line in lines).encode(errors="replace"))


def _joined(old: Caption, new: str, request: CaptionRequest) -> tuple[str, ...]:
    """Add `new` to a caption, skipping what is there already, so a rerun changes nothing."""
    if request.captioner == "tags":
        there = {_folded(tag) for line in old.lines for tag in line.split(",")}
        new = ", ".join(tag for tag in new.split(", ") if _folded(tag) not in there)
    elif new in old.text:
        new = ""
    if not new:
        return old.lines
    if request.mode == "append":
        return (*old.lines[:-1], _followed_by(old.lines[-1], new))
    # The trigger word stays in front.
    trigger = request.trigger.strip()
    first = re.sub(rf"^{re.escape(trigger)}(,\s*|$)", "", old.lines[0]) if trigger else old.lines[0]
    return (_followed_by(new, first).rstrip(", "), *old.lines[1:])


def _followed_by(first: str, second: str) -> str:
    return f"{first}{' ' if first[-1] in ',.!?' else ', '}{second}"


def _folded(tag: str) -> str:
    return tag.strip().replace("_", " ").casefold()


@dataclass
class Masks:
    noun = "mask"
    request: MaskRequest
    # The pictures that have a mask in the folder of masks.
    in_mask_folder: Container[str]

    def __post_init__(self) -> None:
        self._part_list = cache(read_part_list)

    def read(self, item: Item, at_least: Size) -> Image.Image:
        """Read what the model is to see: the picture as its crops are turned, or a clip's cut."""
        first, *others = self._parts(item) or (None,)
        if not isinstance(first, Cut):
            return item.read(at_least).rotate(-turn_of(first), expand=True)
        if others:
            problem = "its cuts would share a mask that was made for only one of them"
            raise UnusablePicture(item.file, problem, "Paint one that suits all, or leave it.")
        return read_part(item.file, first, at_least)

    def _parts(self, item: Item) -> tuple[Part, ...]:
        return self._part_list(item.file.parent).get(nfc(item.file.name), ())

    def file(self, item: Item) -> Path:
        return mask_path(item.file)

    def is_wanted(self, item: Item) -> bool:
        has_one = item.mask_name is not None or item.path in self.in_mask_folder
        return self.request.mode != "missing" or not has_one

    def is_as_scanned(self, item: Item) -> bool:
        return item.mask_name is not None or not has_side_file(item.file, MASK_SUFFIX)

    def write(self, change: Change, item: Item, answer: Image.Image | None) -> None:
        if answer is None:
            raise NothingFound("The model sees no subject in it.", "Paint its mask, or leave it.")
        turn = turn_of(next(iter(self._parts(item)), None))
        answer = Subjects(answer).choose(self.request.subject).rotate(turn, expand=True)
        size = within(item.size or answer.size, _LONGEST_MASK_SIDE)
        write_mask(change, item.file, answer.resize(size, Image.Resampling.BILINEAR))


Sidecars = Captions | Masks
