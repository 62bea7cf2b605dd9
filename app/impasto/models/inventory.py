"""What the library holds, and what each model in it still needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from impasto.models import library
from impasto.models.folder import ModelFolder
from impasto.models.single_file.experts import denoisers
from impasto.models.single_file.lineage import Derivative, derivative_of, with_named_scheduler
from impasto.models.single_file.parts import USE_WIDER
from impasto.models.single_file.reading import (
    Surroundings,
    derivative_in,
    find_parts,
    recognise,
    with_denoisers,
)
from impasto.models.single_file.recognition import contents_of
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter


@dataclass(frozen=True)
class LibraryModel:
    path: Path
    kind: Literal["model", "part", "unusable"]
    # Of an unusable file, why.
    title: str
    family: str | None = None
    missing: list[str] = field(default_factory=list)


def take_inventory(folders: Sequence[Path] | None = None) -> list[LibraryModel]:
    """Of the library, unless folders are named. Adapters and unknown networks are left out."""
    surroundings = Surroundings()
    files = library.files_in(library.library_folders() if folders is None else folders)
    entries = []
    for path in files:
        try:
            entries.append(_folder(path) if path.is_dir() else _file(path, surroundings))
        except Refused as error:
            # A setting is all that a lone expert lacks.
            why = _with_remedy(error) if isinstance(error, BadSetting) else error.cause
            why = why.replace(f"read {path}", "read it").replace(str(path), "It", 1)
            entries.append(LibraryModel(path, "unusable", why))
    return [entry for entry in entries if entry]


def trainable_models(reporter: Reporter = SILENT) -> list[LibraryModel]:
    reporter.progress("Searching the library")
    return [entry for entry in take_inventory() if entry.kind == "model"]


def _folder(path: Path) -> LibraryModel:
    model = ModelFolder.open(path)
    model.check_complete()
    model.check_supported()
    if derivative := derivative_of(model):
        return _refused(path, derivative)
    return _model(path, with_named_scheduler(model), [])


def _refused(path: Path, derivative: Derivative) -> LibraryModel:
    return LibraryModel(path, "unusable", _with_remedy(derivative.refusal("It")))


def _with_remedy(refusal: Refused) -> str:
    return f"{refusal.cause} {refusal.remedy}"


def _model(path: Path, model: ModelFolder, missing: list[str]) -> LibraryModel:
    predicts_v = model.config("scheduler").get("prediction_type") == "v_prediction"
    title = model.spec.title + (", v-prediction" if predicts_v else "")
    return LibraryModel(path, "model", title, model.spec.full_name, missing)


def _file(path: Path, surroundings: Surroundings) -> LibraryModel | None:
    contents, settings = contents_of(path), ModelSettings()
    if not contents.networks:
        return None
    if not contents.denoiser:
        part = contents.networks[0]
        if part.obstacle:
            raise Refused(f"{path} is {contents.title}, but {part.obstacle}.", USE_WIDER)
        return LibraryModel(path, "part", part.layout.title)
    found = recognise(path)
    if derivative := derivative_in(found, settings):
        return _refused(path, derivative)
    own = denoisers(found.spec, path, found.denoiser, settings)
    if own[found.spec.components.denoiser] != found.denoiser:
        return LibraryModel(path, "part", f"Second expert of {found.spec.title}")
    missing = find_parts(found, settings, surroundings).missing
    return _model(path, with_denoisers(found, own), [*missing.values()])
