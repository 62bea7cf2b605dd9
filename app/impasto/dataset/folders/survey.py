"""The folders as a run would take them, to show before there is one."""

from dataclasses import dataclass
from typing import Self

from impasto.dataset.examples.buckets import Framing, frame_together
from impasto.dataset.folders.health import Finding, check_health
from impasto.dataset.folders.reading import read_folder
from impasto.dataset.folders.scan import Scan
from impasto.dataset.media.pictures import Size
from impasto.models.lookup import describe_model
from impasto.models.specs import FamilySpec, catalog_models, family_spec
from impasto.settings.data import DataFolder, DataSettings
from impasto.settings.schema import ModelSettings
from impasto_system.progress import Reporter

USUAL_RESOLUTION = 1024
_USUAL_BUCKET_STEP = 64


@dataclass(frozen=True)
class Survey:
    data: DataSettings  # With the model's resolution, frames and rate where none was given.
    spec: FamilySpec | None  # None until a model is chosen.

    @classmethod
    def for_model(cls, source: str, data: DataSettings) -> Self:
        """Take from a model, unless `source` is empty, what `data` leaves open."""
        spec, usual = None, {"resolution": USUAL_RESOLUTION}
        if source in catalog_models() and "data" in family_spec(source).recipe:
            spec = family_spec(source)
            usual = spec.recipe["data"]
        elif source:
            model = describe_model(source, ModelSettings())
            spec = model.spec
            usual = spec.recipe.get("data") or {"resolution": model.pixel_side()}
        resolved = {
            "resolution": data.resolution or usual["resolution"],
            "frames": (data.frames or usual["frames"]) if "frames" in usual else None,
            "fps": data.fps or usual.get("fps"),
        }
        return cls(data.model_copy(update=resolved), spec)

    def read(self, folder: DataFolder, reporter: Reporter) -> Scan:
        return read_folder(folder, self.data, reporter, any_model=self.spec is None)

    def assess(self, scans: list[Scan]) -> tuple[dict[Size, Framing], list[Finding]]:
        """Frame the usable items of all folders together, and check their health."""
        assert self.data.resolution
        step = self.spec.bucket_step if self.spec else min(_USUAL_BUCKET_STEP, self.data.resolution)
        sizes = (item.size for scan in scans for item in scan.usable if item.size)
        framings = frame_together(sizes, self.data, step)
        return framings, check_health(scans, self.data, framings)
