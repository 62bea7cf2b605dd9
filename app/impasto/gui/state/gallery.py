"""The user's folders as one list to browse: filtered, selected and framed as training would."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

from impasto.dataset.captions.text import UnusableCaption, folder_trigger, read_caption
from impasto.dataset.editing.picture_lists import SplitChoice, set_split_choice
from impasto.dataset.editing.tags import has_tag, tag_counts
from impasto.dataset.examples.buckets import Framing, frame_together
from impasto.dataset.examples.split import Groups, choose_split, ranked_groups
from impasto.dataset.folders.health import Finding, Kind, check_health
from impasto.dataset.folders.mask_sources import MaskedScan, folder_masks
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.notices import counted_media, listed
from impasto.dataset.folders.options import recaptioned
from impasto.dataset.folders.pairing import PairedScan, find_pairs
from impasto.dataset.folders.reading import exclude_nested_folders
from impasto.dataset.folders.scan import LEFT_OUT, Scan, scan_folder
from impasto.dataset.folders.unused import EXPLANATIONS
from impasto.dataset.folders.walk import caption_file
from impasto.dataset.media.colour import Channel
from impasto.dataset.media.pictures import Size
from impasto.dataset.media.timing import Timing
from impasto.gui.state.form import SettingsForm
from impasto.models.lookup import describe_model
from impasto.models.specs import FamilySpec, catalog_models, family_spec
from impasto.settings.data import DataFolder, DataSettings
from impasto.settings.overrides import build_settings
from impasto.settings.schema import Settings
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Reporter

Filter = Literal["all", "uncaptioned", "skipped", "left_out", "held_out"]
# An entry's root and path. Unlike its index, it holds from one reading to the next.
Key = tuple[str, str]
_UNTIL_A_MODEL_IS_CHOSEN = 1024, 64
_NO_CLIPS = "It is a clip, and the chosen model learns from pictures. Choose a video model for it."


class Entry(NamedTuple):
    """Plain values, so that tens of thousands pass between processes in a moment."""

    root: str
    path: str
    size: Size | None
    digest: str | None
    caption: str
    # None for a caption that comes from metadata or from the folder's name.
    caption_name: str | None
    problem: str | None
    left_out: bool = False
    # Its file, its channel, and something that changes when the file does.
    mask_place: tuple[str, Channel, str] | None = None
    # The file and channel of a mask that cannot be read, which is then its `problem`.
    damaged_mask: tuple[str, Channel] | None = None
    timing: Timing | None = None  # Of a clip.
    before: str | None = None  # The file that it is an edit of.
    is_prior: bool = False
    caption_extension: str | None = None  # Its folder's.
    inverts_mask: bool = False
    split_choice: SplitChoice | None = None

    @property
    def can_be_held_out(self) -> bool:
        return not self.problem and not self.is_prior

    @property
    def key(self) -> Key:
        return self.root, self.path

    @property
    def file(self) -> Path:
        return Path(self.root, self.path)

    @property
    def caption_file(self) -> Path:
        return caption_file(self.file, self.caption_name, self.caption_extension)

    @property
    def mask(self) -> Mask | None:
        if self.mask_place is None:
            return None
        file, channel, _ = self.mask_place
        # A grey mask is one that was painted beside the picture, and is never inverted.
        return Mask(Path(file), channel, self.inverts_mask and channel != "grey")


class Concern(NamedTuple):
    """All findings of one kind."""

    problem: str
    remedy: str
    # Indices into the gallery, group after group.
    pictures: list[int]
    # Of duplicates: each copy, with the one to keep in its place.
    copies: dict[int, int]


@dataclass
class Gallery:
    resolution: int = _UNTIL_A_MODEL_IS_CHOSEN[0]
    family: str | None = None
    entries: list[Entry] = field(default_factory=list)
    framings: dict[Size, Framing] = field(default_factory=dict)
    # Pictures by training size, from tall to wide.
    buckets: dict[Size, int] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    triggers: dict[str, str] = field(default_factory=dict)  # By root.
    # These two are as they were when it was read.
    tags: list[tuple[str, int]] = field(default_factory=list)
    concerns: dict[Kind, Concern] = field(default_factory=dict)
    groups: Groups = field(default_factory=list)
    validation_pictures: int | None = None
    # The digests that a new run would hold out, or why it would be refused.
    held_out: set[str] = field(default_factory=set)
    split_problem: str | None = None

    def is_held_out(self, entry: Entry) -> bool:
        return entry.digest in self.held_out and entry.can_be_held_out

    def held_out_with(self, changed: Iterable[Entry] = ()) -> set[str]:
        """What a new run would hold out, were these entries changed. Refuses as the run would."""
        by_key = {entry.key: entry for entry in changed}
        own = [by_key.get(entry[:2], entry) for entry in self.entries if entry.can_be_held_out]
        return choose_split(self.groups, own, self.validation_pictures).held_out if own else set()

    def matching(
        self, kind: Filter, search: str = "", among: Sequence[int] | None = None
    ) -> list[int]:
        found = list(range(len(self.entries)) if among is None else among)
        entries = self.entries
        if kind == "skipped":
            found = [i for i in found if entries[i].problem and not entries[i].left_out]
        elif kind == "left_out":
            found = [i for i in found if entries[i].left_out]
        elif kind == "held_out":
            found = [i for i in found if self.is_held_out(entries[i])]
        elif kind == "uncaptioned":
            found = [i for i in found if not entries[i].caption and not entries[i].problem]
        for word in search.lower().split():
            found = [i for i in found if word in f"{entries[i].path} {entries[i].caption}".lower()]
        return found

    def index_of(self, key: Key) -> int | None:
        return next((i for i, entry in enumerate(self.entries) if entry[:2] == key), None)

    def with_tag(self, tag: str) -> list[int]:
        entries = enumerate(self.entries)
        return [i for i, entry in entries if not entry.problem and has_tag(entry.caption, tag)]

    def note_caption(self, saved: Entry, text: str) -> None:
        """Its file now holds `text`. cat.jpg and cat.png may share cat.txt."""
        file, stem = saved.caption_file, saved.path.rsplit(".", 1)[0]
        for index, entry in enumerate(self.entries):
            if entry.path.startswith(stem) and entry.caption_file == file:
                self.entries[index] = entry._replace(caption=text, caption_name=file.name)

    def note(self, changed: Iterable[Entry]) -> None:
        """These take the place of the entries for the same pictures."""
        by_key = {entry.key: entry for entry in changed}
        self.entries = [by_key.get(entry[:2], entry) for entry in self.entries]


def marked(entries: Iterable[Entry], left_out: bool) -> list[Entry]:
    return [e._replace(left_out=left_out, problem=LEFT_OUT if left_out else None) for e in entries]


def with_new_captions(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Those whose caption file can be read, with what it holds now."""
    for entry in entries:
        with contextlib.suppress(UnusableCaption):
            file = entry.caption_file
            text = "\n".join(read_caption(file).lines)
            yield entry._replace(caption=text, caption_name=file.name)


def by_folder(entries: Iterable[Entry]) -> Mapping[str, list[str]]:
    paths = defaultdict(list)
    for entry in entries:
        paths[entry.root].append(entry.path)
    return paths


def caption_extensions(entries: Iterable[Entry]) -> dict[str, str]:
    """By folder, of those that name one."""
    return {entry.root: entry.caption_extension for entry in entries if entry.caption_extension}


def own_masks(entries: Iterable[Entry]) -> Mapping[str, list[str]]:
    """By folder, the mask files beside these pictures. A mask folder is never changed."""
    files = defaultdict(list)
    for entry in entries:
        place = entry.mask_place or entry.damaged_mask
        if place and place[1] == "grey":
            files[entry.root].append(place[0])
    return files


class Request(NamedTuple):
    """All of a form that shapes the gallery."""

    model: str
    data: DataSettings
    validation_pictures: int | None = None
    revision: int = Settings().train.revision

    @classmethod
    def of(cls, draft: SettingsForm) -> Self:
        """A wrong value counts as not given. The Train page says what is wrong with it."""
        wrong = draft.problems()
        names = ("resolution", "upscale", "trigger", "masks", "fps", "frames")
        keys = (f"data.{name}" for name in names)
        typed = {k.removeprefix("data."): draft.get(k) for k in keys if k not in wrong}
        folders = [
            {name: text for name, text in folder.layer().items() if name != "repeats"}
            for folder in draft.folders
        ]
        given = {name: text for name, text in typed.items() if text}
        data = DataSettings.model_validate(given | {"folders": folders})
        split = build_settings(
            {
                table: {name: text}
                for table, name in (("validation", "pictures"), ("train", "revision"))
                if (key := f"{table}.{name}") not in wrong and (text := draft.get(key))
            }
        )
        return cls(draft.get("model.source"), data, split.validation.pictures, split.train.revision)


def read_gallery(request: Request, reporter: Reporter = SILENT) -> Gallery:
    spec, usual = _facts_of(request.model)
    step = spec.bucket_step if spec else _UNTIL_A_MODEL_IS_CHOSEN[1]
    gallery = Gallery(request.data.resolution or usual, spec.name if spec else None)
    recipe = spec.recipe.get("data", {}) if spec else {}
    frames = recipe.get("frames") and (request.data.frames or recipe["frames"])
    video = {"frames": frames, "fps": request.data.fps or recipe.get("fps")}
    data = request.data.model_copy(update={"resolution": gallery.resolution} | video)
    clips = spec is None or spec.frame_step is not None
    read = [(f, scan) for f in data.folders if (scan := _add(gallery, f, data, clips, reporter))]
    scans = [scan for _, scan in read]
    gallery.entries.sort(key=lambda entry: entry.problem is not None and not entry.left_out)
    usable = [entry for entry in gallery.entries if not entry.problem]
    sizes = [entry.size for entry in usable if entry.size]
    gallery.framings = frame_together(
        sizes, gallery.resolution, step, data.upscale, video=bool(data.frames)
    )
    counts = Counter(gallery.framings[size].bucket for size in sizes)
    gallery.buckets = {b: counts[b] for b in sorted(counts, key=lambda b: (b[0] / b[1], b))}
    reporter.progress("Looking for duplicates and other problems")
    gallery.tags = tag_counts(entry.caption for entry in usable)
    gallery.concerns = _concerns(check_health(scans, data, step), gallery.entries)
    # As in a run, a damaged caption file does not count where the options pass over it.
    own = [recaptioned(scan, folder) for folder, scan in read if not folder.regularisation]
    gallery.groups = ranked_groups(own, data, request.revision)
    gallery.validation_pictures = request.validation_pictures
    try:
        gallery.held_out = gallery.held_out_with()
    except Refused as error:
        gallery.split_problem = str(error)
    return gallery


def _add(
    gallery: Gallery, folder: DataFolder, data: DataSettings, clips: bool, reporter: Reporter
) -> Scan | None:
    masked = paired = None
    try:
        extension = folder.caption_extension
        scan = scan_folder(folder.path, reporter, clips=clips, caption_extension=extension)
        scan = exclude_nested_folders(scan, folder, data)
        masked = MaskedScan(scan, {})
        masked = folder_masks(scan, folder, data, reporter)
        paired = find_pairs(masked.scan, folder.before, reporter)
    except Refused as error:
        gallery.notices.append(str(error))
    if masked is None:
        return None
    paired = paired or PairedScan(masked.scan)
    scan, root = paired.scan, str(paired.scan.root)
    gallery.triggers[root] = folder_trigger(folder, data)
    gallery.notices += [f"Cannot open {name}." for name in scan.unreadable_folders[:5]]
    gallery.notices += [*scan.notices, *paired.notices]
    gallery.entries += [Entry(root, p, None, None, "", None, _NO_CLIPS) for p in scan.unread_clips]
    for item in scan.items:
        found, damaged = masked.masks.get(item.path), masked.damaged.get(item.path)
        gallery.entries.append(
            Entry(
                root,
                item.path,
                item.size,
                item.digest,
                "\n".join(item.caption.lines),
                item.caption_name,
                item.problem,
                item.left_out,
                (str(found.mask.file), found.mask.channel, found.digest) if found else None,
                (str(damaged.file), damaged.channel) if damaged else None,
                item.timing,
                str(before.file) if (before := paired.befores.get(item.path)) else None,
                folder.regularisation,
                folder.caption_extension,
                bool(found and found.mask.inverted),
                item.split_choice,
            )
        )
    return scan


def _concerns(findings: list[Finding], entries: list[Entry]) -> dict[Kind, Concern]:
    index_of = {entry.file: index for index, entry in enumerate(entries)}
    by_kind = defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append(finding)
    concerns: dict[Kind, Concern] = {}
    for kind, alike in by_kind.items():
        if kind in EXPLANATIONS:  # These files are not in the gallery, so they are named here.
            names = listed([file.name for file in alike[0].files])
            problem = f"{alike[0].problem.removesuffix('.')}: {names}."
            concerns[kind] = Concern(problem, alike[0].remedy, [], {})
            continue
        groups = [[index_of[file] for file in finding.files] for finding in alike]
        pictures = [index for group in groups for index in group]
        problem = alike[0].problem
        if len(groups) > 1:
            # Without the first group's own count, and without its caption.
            first = counted_media([entries[index].timing for index in groups[0]])
            what = problem.removeprefix(first).partition(', "')[0].rstrip(".")
            every = counted_media([entries[index].timing for index in pictures])
            problem = f"{every}{what}, in {len(groups):,} groups."
        are_copies = kind in ("exact_duplicates", "near_duplicates")
        copies = {copy: group[0] for group in groups if are_copies for copy in group[1:]}
        concerns[kind] = Concern(problem, alike[0].remedy, pictures, copies)
    return concerns


def _facts_of(source: str) -> tuple[FamilySpec | None, int]:
    """The model's family and usual resolution. The Train page says what fails."""
    if source in catalog_models() and "data" in (spec := family_spec(source)).recipe:
        return spec, spec.recipe["data"]["resolution"]
    with contextlib.suppress(ImpastoError):
        if source:
            model = describe_model(source)
            usual = model.spec.recipe.get("data", {}).get("resolution")
            return model.spec, usual or model.pixel_side()
    return None, _UNTIL_A_MODEL_IS_CHOSEN[0]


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


def choose(gallery: Gallery, entries: list[Entry], choice: SplitChoice | None) -> list[Entry]:
    """Store the choice and return the entries with it, unless it would get a run refused."""
    changed = [entry._replace(split_choice=choice) for entry in entries]
    # A split that is refused already may take several steps to mend.
    if choice and not gallery.split_problem:
        gallery.held_out_with(changed)
    for root, paths in by_folder(entries).items():
        set_split_choice(Path(root), paths, choice)
    return changed


def standing(gallery: Gallery, entry: Entry) -> str:
    """Which side of the split a picture is on in a new run, and why."""
    if gallery.split_problem:
        return gallery.split_problem
    if entry.split_choice == "always_train":
        return "Always trained on, by your choice."
    if entry.split_choice == "hold_out":
        if gallery.validation_pictures == 0:
            return "Chosen to be held out, but trained on while validation.pictures is 0."
        return "Held out of training, by your choice."
    if not gallery.is_held_out(entry):
        return "Trained on."
    if any(each.split_choice == "hold_out" and each.can_be_held_out for each in gallery.entries):
        return "Held out of training, as a copy of one that you chose."
    return "Held out of training, to measure progress."
