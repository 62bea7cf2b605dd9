"""The dataset as one list to browse, with the buckets and the validation split of a new run."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, Self, get_args

from impasto.dataset.captions.text import UnusableCaption, folder_trigger, read_caption
from impasto.dataset.editing import bulk
from impasto.dataset.editing.picture_lists import SplitChoice
from impasto.dataset.editing.tags import has_tag, tag_counts
from impasto.dataset.examples.split import Groups, choose_split, ranked_groups
from impasto.dataset.examples.windows import ClipUse
from impasto.dataset.folders.framings import Framings, resolution_of
from impasto.dataset.folders.health import Finding, Kind, Severity, outlier_finding
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.reading import USUAL_RESOLUTION, DatasetPreview
from impasto.dataset.folders.scan import LEFT_OUT, Item, MediaFile, Scan, scan_folder
from impasto.dataset.folders.unused import Reason
from impasto.dataset.media.formats import counted_media, media_plural
from impasto.dataset.media.pictures import Size
from impasto.gui.state.losses import Losses
from impasto.gui.state.window_state import Order
from impasto.settings.data import DataFolder, DataSettings
from impasto.settings.form import FolderForm, SettingsForm
from impasto.settings.overrides import BadSetting, build_settings
from impasto.settings.schema import Settings
from impasto_system.actions import Action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Reporter

Filter = Literal["all", "uncaptioned", "skipped", "left_out", "held_out"]
# An entry's root and name. Unlike its index, this key survives a rescan.
Key = tuple[str, str]

_NO_CLIPS = "It is a clip, and the chosen model learns from pictures. Choose a video model for it."
_SHAPING_KEYS = (
    *("data.resolution", "data.upscale", "data.trigger", "data.masks", "data.fps", "data.frames"),
    "data.buckets",
    *("validation.pictures", "train.revision", "train.purpose"),
)


@dataclass(frozen=True, kw_only=True)
class Entry(MediaFile):
    """One picture or clip in the gallery. It is small, since thousands pass between processes."""

    problem: str | None
    caption: str = ""  # The text of its caption file, if any, which is what gets edited.
    mask: Mask | None = None
    mask_version: str = ""  # Changes when the mask's file does.
    before: Path | None = None  # In an edit pair, the picture before the edit.
    references: tuple[Path, ...] = ()  # The edit's further pictures.

    @classmethod
    def of(cls, item: Item) -> Self:
        return cls(
            **{shared.name: getattr(item, shared.name) for shared in fields(MediaFile)},
            problem=item.problem,
            caption=(item.overridden_caption or item.caption).as_written,
            mask=item.mask.mask if item.mask else None,
            mask_version=item.mask.digest if item.mask else "",
            before=item.before.file if item.before else None,
            references=tuple(each.file for each in item.references),
        )

    @property
    def root(self) -> str:
        return str(self.folder.path)

    @property
    def key(self) -> Key:
        return self.root, self.name

    @property
    def is_prior(self) -> bool:
        return self.folder.regularisation

    @property
    def can_be_held_out(self) -> bool:
        return not self.problem and not self.is_prior

    def with_saved_caption(self, text: str) -> Self:
        return replace(self, caption=text, caption_name=self.caption_file.name)

    def with_painted_mask(self, file: Path) -> Self:
        mended = replace(self, problem=None, has_damaged_mask=False)
        return replace(mended, mask=Mask(file), mask_name=file.name, mask_version=str(time.time()))


class Concern(NamedTuple):
    """All of the health check's findings of one kind."""

    severity: Severity
    problem: str
    advice: str
    actions: tuple[Action, ...]
    pictures: list[int]  # Indices into the gallery, group after group.
    copies: dict[int, int]  # For duplicates: maps each copy to the picture to keep.


@dataclass
class Gallery:
    resolutions: Sequence[int] = (USUAL_RESOLUTION,)  # Of its folders, in ascending order.
    family: str | None = None
    entries: list[Entry] = field(default_factory=list)
    media: str = "pictures"  # What to call the usable entries.
    framings: Framings = field(default_factory=Framings)
    buckets: dict[Size, int] = field(default_factory=dict)  # Picture counts, the largest first.
    shapes: Sequence[Size] = ()  # The buckets that a crop snaps to.
    # With a video model: how much of each clip is used, by its location, and a window's length.
    clips: dict[Path, ClipUse] = field(default_factory=dict)
    window_seconds: float | None = None
    notices: list[str | ImpastoError] = field(default_factory=list)
    triggers: dict[str, str] = field(default_factory=dict)  # By root.
    # `tags` and `concerns` date from the scan, and do not follow later edits.
    tags: list[tuple[str, int]] = field(default_factory=list)
    concerns: dict[Kind, Concern] = field(default_factory=dict)
    losses: Losses = field(default_factory=Losses)
    groups: Groups = field(default_factory=list)
    validation_pictures: int | None = None
    # The digests that a new run would hold out, or why it would be refused.
    held_out: set[str] = field(default_factory=set)
    split_problem: ImpastoError | None = None

    def matching(
        self, kind: Filter, search: str = "", among: Sequence[int] | None = None
    ) -> list[int]:
        """Return the indices of the entries that pass the filter and contain all search words."""
        tests: dict[Filter, Callable[[Entry], object]] = {
            "uncaptioned": lambda entry: not entry.caption and not entry.problem,
            "skipped": lambda entry: entry.problem and not entry.left_out,
            "left_out": lambda entry: entry.left_out,
            "held_out": self.is_held_out,
        }
        entries = self.entries
        found = list(range(len(entries)) if among is None else among)
        if test := tests.get(kind):
            found = [i for i in found if test(entries[i])]
        for word in search.lower().split():
            found = [i for i in found if word in f"{entries[i].name} {entries[i].caption}".lower()]
        return found

    def in_order(self, indices: list[int], order: Order) -> list[int]:
        """Sort entries so that those most in need of a look come first, and skipped ones last."""

        def rank(index: int) -> tuple[bool, float]:
            entry = self.entries[index]
            if entry.size is None:
                return True, 0
            if order == "loss":
                return False, -(self.losses.of(entry) or 0)
            (width, height), framing = entry.size, self.framings.of(entry)
            cut = framing.share_cut_off if framing and not entry.problem else 0
            measures = {"resolution": width * height, "shape": width / height, "crop": -cut}
            return False, (measures | {"caption": len(entry.caption)})[order]

        return indices if order == "name" else sorted(indices, key=rank)

    def trained_shape(self, entry: Entry) -> Size | None:
        """Return the shape that training cuts a picture to, or its own if it is not trained on."""
        framing = None if entry.problem else self.framings.of(entry)
        return framing.bucket if framing else entry.size

    def index_of(self, key: Key) -> int | None:
        return next((i for i, entry in enumerate(self.entries) if entry.key == key), None)

    def with_tag(self, tag: str) -> list[int]:
        entries = enumerate(self.entries)
        return [i for i, entry in entries if not entry.problem and has_tag(entry.caption, tag)]

    def update_caption(self, saved: Entry, text: str) -> None:
        """Update all entries that use this caption file: cat.jpg and cat.png share cat.txt."""
        file, stem = saved.caption_file, saved.path.rsplit(".", 1)[0]
        for index, entry in enumerate(self.entries):
            if entry.path.startswith(stem) and entry.caption_file == file:
                self.entries[index] = entry.with_saved_caption(text)

    def note(self, changed: Iterable[Entry]) -> None:
        """Replace the entries that have the same keys as `changed`."""
        by_key = {entry.key: entry for entry in changed}
        self.entries = [by_key.get(entry.key, entry) for entry in self.entries]

    def set_outliers(self, finding: Finding) -> None:
        """Add the finding of the likeness model, which comes later than the others."""
        self.concerns.pop(finding.kind, None)
        ranks = {file: rank for rank, file in enumerate(finding.files)}
        names = tuple({file.name for file in ranks})
        # Names are compared first, since a path for each of 30,000 entries would be slow.
        found = {
            index: ranks[entry.location]
            for index, entry in enumerate(self.entries)
            if entry.name.endswith(names) and not entry.problem and entry.location in ranks
        }
        if pictures := sorted(found, key=found.__getitem__):
            problem = outlier_finding([self.entries[index] for index in pictures]).problem
            concern = Concern(finding.severity, problem, finding.advice, (), pictures, {})
            problems = {k: each for k, each in self.concerns.items() if each.severity == "problem"}
            self.concerns = problems | {finding.kind: concern} | self.concerns

    def is_held_out(self, entry: Entry) -> bool:
        return entry.digest in self.held_out and entry.can_be_held_out

    def held_out_with(self, changed: Iterable[Entry] = ()) -> set[str]:
        """Return the digests that a new run would hold out after `changed`, or raise Refused."""
        by_key = {entry.key: entry for entry in changed}
        own = [by_key.get(entry.key, entry) for entry in self.entries if entry.can_be_held_out]
        return choose_split(self.groups, own, self.validation_pictures).held_out if own else set()

    def store_split_choice(self, entries: list[Entry], choice: SplitChoice | None) -> list[Entry]:
        """Save the choice and return the updated entries. Refuse one that breaks the split."""
        files = {entry.file for entry in entries}  # All parts of a file stay on one side.
        changed = [replace(e, split_choice=choice) for e in self.entries if e.file in files]
        # A split that is already invalid is not checked, since fixing it may take several steps.
        if choice and not self.split_problem:
            self.held_out_with(changed)
        bulk.set_split_choices(paths_by_folder(entries), choice)
        return changed

    def describe_split(self, entry: Entry) -> str | ImpastoError:
        """Say whether a new run would train on a picture or hold it out, and why."""
        if self.split_problem:
            return self.split_problem
        if entry.split_choice == "always_train":
            return "Always trained on, by your choice."
        if entry.split_choice == "hold_out":
            if self.validation_pictures == 0:
                return "Chosen to be held out, but trained on while validation is off."
            return "Held out of training, by your choice."
        if not self.is_held_out(entry):
            return "Used for training."
        if any(each.split_choice == "hold_out" and each.can_be_held_out for each in self.entries):
            return "Held out of training, as a copy of one that you chose."
        return "Held out of training, to measure progress."


class Request(NamedTuple):
    """The settings of the form that affect the gallery."""

    model: str
    data: DataSettings
    validation_pictures: int | None = None
    revision: int = Settings().train.revision
    purpose: str = Settings().train.purpose

    @classmethod
    def of(cls, form: SettingsForm) -> Self:
        """Build a request from the form, ignoring invalid values, which the Train page reports."""
        wrong = form.problems()
        tables: dict[str, dict[str, object]] = defaultdict(dict)
        for key in _SHAPING_KEYS:
            table, name = key.split(".")
            if key not in wrong and form.get(key):
                tables[table][name] = form.get(key)
        tables["data"]["folders"] = list(filter(None, map(_shaping_options, form.folders)))
        given = build_settings(tables)
        pictures = given.validation.pictures
        return cls(
            form.get("model.source"),
            given.data,
            pictures,
            given.train.revision,
            given.train.purpose,
        )


def read_gallery(request: Request, reporter: Reporter = SILENT) -> Gallery:
    try:
        survey = DatasetPreview.for_model(request.model, request.data, request.purpose)
    except ImpastoError:  # The Train page says what is wrong with the model.
        survey = DatasetPreview.for_model("", request.data)
    survey = replace(survey, revision=request.revision)
    frames, fps = survey.data.frames, survey.data.fps
    gallery = Gallery(
        shapes=survey.buckets(),
        window_seconds=frames / fps if frames and fps else None,
        resolutions=sorted({resolution_of(each, survey.data) for each in survey.data.folders}),
        family=survey.spec.name if survey.spec else None,
        validation_pictures=request.validation_pictures,
    )
    scans: list[Scan] = []
    for folder in survey.data.folders:
        try:
            scans.append(survey.read(folder, reporter))
        except Refused as error:
            gallery.notices.append(error)
            # Its pictures are still shown if only its options are at fault.
            with contextlib.suppress(Refused):
                scans.append(scan_folder(folder, reporter))
    for scan in scans:
        gallery.triggers[str(scan.root)] = folder_trigger(scan.folder, survey.data)
        gallery.notices += [f"Cannot open {name}." for name in scan.unreadable_folders[:5]]
        gallery.notices += scan.notices
        unread = (Entry(folder=scan.folder, path=p, problem=_NO_CLIPS) for p in scan.unread_clips)
        gallery.entries += [*unread, *map(Entry.of, scan.items)]
    gallery.entries.sort(key=lambda entry: entry.problem is not None and not entry.left_out)

    reporter.progress("Looking for duplicates and other problems")
    gallery.framings, findings = survey.assess(scans)
    usable = [entry for entry in gallery.entries if not entry.problem]
    gallery.media = media_plural(entry.path for entry in usable)
    gallery.clips = survey.clip_uses(usable)
    counts = Counter(framing.bucket for framing in map(gallery.framings.of, usable) if framing)
    gallery.buckets = {b: counts[b] for b in sorted(counts, key=lambda b: (-counts[b], b))}
    gallery.tags = tag_counts(entry.caption for entry in usable)
    gallery.concerns = _concerns(findings, gallery.entries)
    own = [item for scan in scans if not scan.folder.regularisation for item in scan.usable]
    gallery.groups = ranked_groups(own, survey.data, request.revision)
    try:
        gallery.held_out = gallery.held_out_with()
    except Refused as error:
        gallery.split_problem = error
    return gallery


def marked(entries: Iterable[Entry], left_out: bool) -> list[Entry]:
    """Return copies of the entries, marked as left out or as included again."""
    return [replace(e, left_out=left_out, problem=LEFT_OUT if left_out else None) for e in entries]


def with_new_captions(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the entries whose caption file can be read, with what it holds now."""
    for entry in entries:
        with contextlib.suppress(UnusableCaption):
            yield entry.with_saved_caption(read_caption(entry.caption_file).as_written)


def paths_by_folder(entries: Iterable[Entry]) -> dict[DataFolder, list[str]]:
    paths = defaultdict(list)
    for entry in entries:
        paths[entry.folder].append(entry.name)
    return paths


def own_masks(entries: Iterable[Entry]) -> dict[DataFolder, list[str]]:
    """List by folder the mask files beside these pictures. A mask folder is never changed."""
    paths = defaultdict(list)
    for entry in {entry.file: entry for entry in entries}.values():
        if entry.mask_name:
            paths[entry.folder].append(str(PurePosixPath(entry.path).with_name(entry.mask_name)))
    return paths


def _shaping_options(folder: FolderForm) -> dict[str, object]:
    """Return a folder's path and valid options, or nothing if its path is invalid."""
    valid = {}
    for name, text in folder.overrides().items():
        with contextlib.suppress(BadSetting):
            build_settings({"data": {"folders": [{"path": folder.path, name: text}]}})
            valid[name] = text
    valid.pop("repeats", None)
    return valid


def _concerns(findings: list[Finding], entries: list[Entry]) -> dict[Kind, Concern]:
    index_of = {entry.location: index for index, entry in enumerate(entries)}
    concerns = {}
    worst_first = sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))
    for kind in dict.fromkeys(finding.kind for finding in worst_first):
        first, *more = alike = [finding for finding in findings if finding.kind == kind]
        if kind in get_args(Reason):  # These files are not in the gallery, so they are named here.
            groups, problem = [], first.problem_with_names([file.name for file in first.files])
        else:
            groups, problem = [[index_of[file] for file in f.files] for f in alike], first.problem
        pictures = [index for group in groups for index in group]
        if more:
            subject = counted_media([entries[index].timing for index in pictures])
            problem = f"{subject} {first.flaw}, in {len(groups):,} groups."
        are_copies = kind in ("exact_duplicates", "near_duplicates")
        copies = {copy: kept for kept, *others in groups if are_copies for copy in others}
        concerns[kind] = Concern(
            first.severity, problem, first.advice, first.actions, pictures=pictures, copies=copies
        )
    return concerns


@dataclass
class Selection:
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
