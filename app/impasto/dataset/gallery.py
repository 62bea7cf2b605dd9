"""The user's folders as one list to browse: filtered, selected and framed as training would."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

from impasto.catalog.families import family_specs
from impasto.catalog.sources import describe_model
from impasto.dataset.buckets import Framing, frame_together
from impasto.dataset.editing import new_caption_file
from impasto.dataset.pictures import Size
from impasto.dataset.scan import scan_folder
from impasto.settings.draft import Draft
from impasto_common.errors import ImpastoError, Refused
from impasto_common.progress import SILENT, Reporter

Filter = Literal["all", "uncaptioned", "skipped"]
_UNTIL_A_MODEL_IS_CHOSEN = 1024, 64


class Entry(NamedTuple):
    """Plain values, so that tens of thousands pass between processes in a moment."""

    root: str
    path: str
    size: Size | None
    digest: str | None
    caption: str
    caption_name: str | None
    problem: str | None

    @property
    def file(self) -> Path:
        return Path(self.root, self.path)

    @property
    def caption_file(self) -> Path:
        name = self.caption_name
        return self.file.with_name(name) if name else new_caption_file(self.file)

    @property
    def written(self) -> str:
        """What its own file holds. A caption may also come from the folder's name."""
        return self.caption if self.caption_name else ""


@dataclass
class Gallery:
    resolution: int = _UNTIL_A_MODEL_IS_CHOSEN[0]
    entries: list[Entry] = field(default_factory=list)
    framings: dict[Size, Framing] = field(default_factory=dict)
    # Pictures by training size, from tall to wide.
    buckets: dict[Size, int] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def matching(self, kind: Filter, search: str = "") -> list[int]:
        found = list(range(len(self.entries)))
        entries = self.entries
        if kind == "skipped":
            found = [i for i in found if entries[i].problem]
        elif kind == "uncaptioned":
            found = [i for i in found if not entries[i].caption and not entries[i].problem]
        for word in search.lower().split():
            found = [i for i in found if word in f"{entries[i].path} {entries[i].caption}".lower()]
        return found

    def note_caption(self, saved: Entry, text: str) -> None:
        """Its file now holds `text`. cat.jpg and cat.png share cat.txt."""
        file, stem = saved.caption_file, saved.path.rsplit(".", 1)[0]
        for index, entry in enumerate(self.entries):
            if entry.path.startswith(stem) and entry.caption_file == file:
                self.entries[index] = entry._replace(caption=text, caption_name=file.name)


class Request(NamedTuple):
    """All of a form that shapes the gallery."""

    folders: tuple[str, ...]
    model: str
    resolution: int | None
    upscale: bool

    @classmethod
    def of(cls, draft: Draft) -> Self:
        typed = "" if "data.resolution" in draft.problems() else draft.get("data.resolution")
        return cls(
            tuple(folder.path for folder in draft.folders),
            draft.get("model.source"),
            int(typed) if typed.isdecimal() else None,
            draft.get("data.upscale") == "yes",
        )


def read_gallery(request: Request, reporter: Reporter = SILENT) -> Gallery:
    usual, step = _sizes_for(request.model)
    gallery = Gallery(resolution=request.resolution or usual)
    for folder in request.folders:
        try:
            scan = scan_folder(Path(folder), reporter)
        except Refused as error:
            gallery.notices.append(str(error))
            continue
        root = str(scan.root)
        gallery.notices += [f"Cannot open {name}." for name in scan.unreadable_folders[:5]]
        gallery.notices += scan.notices
        for item in scan.items:
            text = "\n".join(item.caption.lines)
            gallery.entries.append(
                Entry(
                    root, item.path, item.size, item.digest, text, item.caption_name, item.problem
                )
            )
    gallery.entries.sort(key=lambda entry: entry.problem is not None)
    sizes = [entry.size for entry in gallery.entries if entry.size and not entry.problem]
    gallery.framings = frame_together(sizes, gallery.resolution, step, request.upscale)
    counts = Counter(gallery.framings[size].bucket for size in sizes)
    gallery.buckets = {b: counts[b] for b in sorted(counts, key=lambda b: (b[0] / b[1], b))}
    return gallery


def _sizes_for(source: str) -> tuple[int, int]:
    """The model's usual resolution, and the step of its sizes. The Train page says what fails."""
    for spec in family_specs().values():
        if source in (model.name for model in spec.models) and "data" in spec.recipe:
            return spec.recipe["data"]["resolution"], spec.bucket_step
    with contextlib.suppress(ImpastoError):
        if source:
            model = describe_model(source)
            size = model.config(model.spec.components.denoiser).get("sample_size") or 64
            own = size if isinstance(size, int) else min(size)
            return model.spec.recipe.get("data", {}).get("resolution", own), model.spec.bucket_step
    return _UNTIL_A_MODEL_IS_CHOSEN


@dataclass
class Selection:
    """Positions in a list, chosen as in a file manager."""

    current: int | None = None
    chosen: set[int] = field(default_factory=set)
    _anchor: int = 0

    def move_to(self, position: int, *, extend: bool = False, toggle: bool = False) -> None:
        if extend:
            low, high = sorted((self._anchor, position))
            self.chosen = set(range(low, high + 1))
        else:
            self.chosen = (self.chosen ^ {position} if toggle else set()) or {position}
            self._anchor = position
        self.current = position if position in self.chosen else min(self.chosen)
