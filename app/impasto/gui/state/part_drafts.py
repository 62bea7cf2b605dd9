"""A file's crops or cuts while they are being edited."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Self

from impasto.dataset.captions.text import UnusableCaption, read_caption
from impasto.dataset.editing.locks import bulk_lock
from impasto.dataset.editing.save_parts import (
    Draft,
    own_caption_file,
    parts_of,
    save_parts,
    successions,
)
from impasto.dataset.folders.scan import MediaFile
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.parts import Crop, Part
from impasto_system.progress import SILENT


class PartDrafts:
    def __init__(
        self, source: MediaFile, parts: Iterable[Part], captions: Mapping[int, str]
    ) -> None:
        """Start from saved parts, and their own captions by their numbers."""
        self.source, self._captions, saved = source, captions, list(parts)
        self.drafts = [Draft(self._refitted(part)) for part in saved]
        # The file was replaced by one of another size or length, and the parts were fitted to it.
        self.were_refitted = self.parts != saved
        self._at_first, self._earlier = list(self.drafts), list[list[Draft]]()
        numbers = [part.number for part in saved]
        chosen = source.part.number if source.part else 0
        self.current = numbers.index(chosen) if chosen in numbers else 0 if saved else None

    @classmethod
    def load(cls, source: MediaFile) -> Self:
        """Read what is on the disk now, which a gallery may lag behind."""
        parts, captions = parts_of(source.file), {}
        for part in parts:
            if file := own_caption_file(source, part):
                with contextlib.suppress(UnusableCaption):  # It stays, unless one is typed.
                    captions[part.number] = read_caption(file).as_written
        return cls(source, parts, captions)

    @property
    def parts(self) -> list[Part]:
        return [draft.part for draft in self.drafts]

    @property
    def part(self) -> Part | None:
        return None if self.current is None else self.drafts[self.current].part

    @property
    def is_changed(self) -> bool:
        return self.drafts != self._at_first

    def caption(self, index: int) -> str:
        part, typed = self.drafts[index]
        return self._captions.get(part.number, "") if typed is None else typed

    def begin_step(self) -> None:
        """Mark the state that `undo` goes back to."""
        if self._earlier[-1:] != [self.drafts]:
            self._earlier.append(list(self.drafts))

    def undo(self) -> None:
        while self._earlier:
            if (earlier := self._earlier.pop()) != self.drafts:
                self.drafts = earlier
                self._keep_current_in_range()
                return

    def add(self, part: Part) -> None:
        self.drafts.append(Draft(part, ""))
        self.current = len(self.drafts) - 1

    def change(self, part: Part, index: int | None = None) -> None:
        """Replace a part, by default the current one, and keep its caption."""
        index = self.current if index is None else index
        assert index is not None
        self.drafts[index] = self.drafts[index]._replace(part=part)

    def type(self, text: str) -> None:
        if self.current is not None:
            self.drafts[self.current] = self.drafts[self.current]._replace(caption=text)

    def remove(self) -> None:
        if self.current is not None:
            del self.drafts[self.current]
            self._keep_current_in_range()

    def replace_all(self, parts: Sequence[Part]) -> None:
        """Start afresh. A part that mostly overlaps an earlier one keeps its caption."""
        earlier, pairs = self.drafts, successions(parts, self.parts)
        self.drafts = [Draft(part, "") for part in parts]
        for new, old in pairs.items():
            part = replace(parts[new], number=earlier[old].part.number)
            self.drafts[new] = Draft(part, earlier[old].caption)
        self.current = 0 if self.drafts else None

    def save(self) -> None:
        verb = "Cut" if is_clip(self.source.path) else "Crop"
        with bulk_lock(SILENT):
            drafts = self._merged_with(parts_of(self.source.file))
            save_parts([(self.source, drafts)], f"{verb} {self.source.file.name}")

    def _merged_with(self, saved: Iterable[Part]) -> list[Draft]:
        """Keep what another window or a command has done meanwhile to the other parts."""
        now = {part.number: Draft(self._refitted(part)) for part in saved}
        ours = (now.get(d.part.number) if d in self._at_first else d for d in self.drafts)
        seen = {draft.part.number for draft in self._at_first}
        return [*filter(None, ours), *(now[number] for number in now if number not in seen)]

    def _keep_current_in_range(self) -> None:
        self.current = min(self.current or 0, len(self.drafts) - 1) if self.drafts else None

    def _refitted(self, part: Part) -> Part:
        size, timing = self.source.source_size, self.source.source_timing
        if isinstance(part, Crop) and size and part.source_size != size:
            return replace(part, box=part.box_at(size), source_size=size)
        if not isinstance(part, Crop) and timing and self.source.misfit(part):
            return replace(part, source_seconds=timing.seconds)
        return part
