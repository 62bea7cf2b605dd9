"""Reads a dataset folder into items, in the same way for training, the gallery and `scan`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from impasto.dataset.examples.buckets import full_buckets
from impasto.dataset.examples.windows import ClipUse, clip_uses
from impasto.dataset.folders.framings import Framings, resolution_of
from impasto.dataset.folders.health import Finding, check_health
from impasto.dataset.folders.options import apply_options
from impasto.dataset.folders.pairing import attach_masks
from impasto.dataset.folders.references import attach_references
from impasto.dataset.folders.scan import Item, MediaFile, Scan, scan_folder
from impasto.dataset.media.formats import FIRST_CLIP_EXTENSIONS, is_clip
from impasto.dataset.media.pictures import Size
from impasto.dataset.media.timing import MIN_FRAMES
from impasto.models.lookup import describe_model
from impasto.models.specs import FamilySpec, catalog_models, family_spec
from impasto.settings.clip_lengths import USUAL_LENGTHS
from impasto.settings.data import DataFolder, DataSettings
from impasto.settings.presets import purposes
from impasto.settings.schema import REVISION, ModelSettings
from impasto_system.progress import Reporter
from impasto_system.text import counted

USUAL_RESOLUTION = 1024
_USUAL_BUCKET_STEP = 64


def read_folder(
    folder: DataFolder,
    data: DataSettings,
    reporter: Reporter,
    *,
    any_model: bool = False,
    revision: int = REVISION,
) -> Scan:
    """Scan a folder, apply its options, and attach its masks and references.

    Clips are read if `data.frames` is set, or with `any_model`, meaning no model is chosen yet.
    """
    scan = apply_options(scan_folder(folder, reporter, clips=any_model or data.frames is not None))
    for other in _folders_with_other_uses(folder, data):
        if not scan.root.resolve().is_relative_to(other.resolve()):
            scan = scan.without(other)
    if revision == 1:
        scan = scan.with_items(map(_as_first_read, scan.items))
    if any_model or (data.frames or 1) >= MIN_FRAMES:
        scan = scan.with_items(_check_length(item, data.fps) for item in scan.items)
    scan = attach_masks(scan, data.for_folder(folder).masks, reporter)
    return attach_references(scan, reporter, numbered=revision > 1)


@dataclass(frozen=True)
class DatasetPreview:
    """Reads folders as a run would, to preview the dataset before any run exists."""

    data: DataSettings  # With the model's resolution, frames and rate where none was given.
    spec: FamilySpec | None  # None until a model is chosen.
    revision: int = REVISION

    @classmethod
    def for_model(cls, source: str, data: DataSettings, purpose: str | None = None) -> Self:
        """Fill the resolution, frames and fps that `data` leaves unset from the model, if any."""
        spec, usual = None, {"resolution": USUAL_RESOLUTION}
        if source in catalog_models() and "data" in family_spec(source).recipe:
            spec = family_spec(source)
            usual = spec.recipe["data"]
        elif source:
            model = describe_model(source, ModelSettings())
            spec = model.spec
            usual = spec.recipe.get("data") or {"resolution": model.pixel_side()}
        if purpose and spec:
            usual = purposes()[purpose].data_for(usual, spec.clip_lengths)
        resolved = {
            "resolution": data.resolution or usual["resolution"],
            "frames": (data.frames or usual["frames"]) if "frames" in usual else None,
            "fps": data.fps or usual.get("fps"),
        }
        return cls(data.model_copy(update=resolved), spec)

    def read(self, folder: DataFolder, reporter: Reporter) -> Scan:
        any_model = self.spec is None
        return read_folder(folder, self.data, reporter, any_model=any_model, revision=self.revision)

    def assess(self, scans: list[Scan]) -> tuple[Framings, list[Finding]]:
        """Bucket the usable items of all folders together, and check their health."""
        resolutions = [resolution_of(scan.folder, self.data) for scan in scans]
        items = [item for scan in scans for item in scan.usable]
        framings = Framings.choose(items, self.data, self._step(resolutions))
        return framings, check_health(scans, self.data, framings, self.clip_uses(items))

    def clip_uses(self, usable: Sequence[MediaFile]) -> dict[Path, ClipUse]:
        """Plan the clips as a run would. That is unknown until a video model is chosen."""
        lengths = self.spec.clip_lengths if self.spec else USUAL_LENGTHS
        return clip_uses(usable, self.data, self.revision, lengths) if self.data.frames else {}

    def buckets(self) -> tuple[Size, ...]:
        """List the buckets of pictures that are large enough for the run's resolution."""
        assert self.data.resolution
        return full_buckets(self.data.resolution, self._step([self.data.resolution]))

    def _step(self, resolutions: Sequence[int]) -> int:
        return self.spec.bucket_step if self.spec else min([_USUAL_BUCKET_STEP, *resolutions])


def _folders_with_other_uses(folder: DataFolder, data: DataSettings) -> Iterator[Path]:
    """Yield the folders to exclude: references, and any that differ in `regularisation`."""
    for other in data.folders:
        if other.regularisation != folder.regularisation:
            yield other.path.expanduser()
        yield from other.reference_folders(other.path.expanduser())


def _as_first_read(item: Item) -> Item:
    """Keep a run of Impasto 0.1.0 to its frames: it read fewer clips, and animations as stills."""
    if not is_clip(item.path):
        return replace(item, timing=None) if item.timing else item
    if item.path.lower().endswith(FIRST_CLIP_EXTENSIONS):
        return item
    fault = "Impasto 0.1.0, which began this run, did not read such clips. A new run does."
    return replace(item, fault=fault, actions=())


def _check_length(item: Item, fps: float | None) -> Item:
    """Skip a clip that has too few frames at `fps`, or else at its own rate."""
    if item.problem or not item.timing:
        return item
    fps = fps or item.timing.fps
    if (count := item.timing.frames_at(fps)) >= MIN_FRAMES:
        return item
    if not is_clip(item.path):  # An animation this short is trained as a still.
        return replace(item, timing=None)
    has = f"its {item.timing} become {count} at {fps:g} fps"
    if count == item.timing.frames:
        has = f"it has {counted(count, 'frame')}"
    fault = (
        f"It is too short: {has}, and {MIN_FRAMES} are needed. "
        f"Use a clip of at least {MIN_FRAMES / fps:.2f} s, or a picture."
    )
    return replace(item, fault=fault)
