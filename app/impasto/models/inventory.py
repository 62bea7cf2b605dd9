"""What the library holds, and what each model in it still needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from impasto.models import library
from impasto.models.distilled import title_of, untrainable
from impasto.models.folder import ModelFolder
from impasto.models.quantized.packed import USE_ANOTHER
from impasto.models.single_file.experts import with_expert_files
from impasto.models.single_file.lineage import derivative_of, with_named_scheduler
from impasto.models.single_file.parts import PartSearch
from impasto.models.single_file.reading import derivative_in, recognise, with_other_parts
from impasto.models.single_file.recognition import contents_of
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused


@dataclass(frozen=True)
class LibraryModel:
    path: Path
    kind: Literal["model", "part", "unusable"]
    # What it is, or why it is unusable.
    title: str
    family: str | None = None
    missing: list[str] = field(default_factory=list)


def take_inventory(folders: Sequence[Path] | None = None) -> list[LibraryModel]:
    """List the models in the library or in `folders`, skipping adapters and unknown networks."""
    search, entries = PartSearch(), []
    for path in library.files_in(library.library_folders() if folders is None else folders):
        try:
            entries.append(_folder_entry(path) if path.is_dir() else _file_entry(path, search))
        except Refused as error:
            # The file may only need a setting, as a lone expert does, so show the advice too.
            why = f"{error.cause} {error.advice}" if isinstance(error, BadSetting) else error.cause
            why = why.replace(f"read {path}", "read it").replace(str(path), "It", 1)
            entries.append(LibraryModel(path, "unusable", why))
    return [entry for entry in entries if entry]


def _folder_entry(path: Path) -> LibraryModel:
    model = ModelFolder.open(path)
    model.check_complete()
    model.check_supported()
    if derivative := untrainable(derivative_of(model), model, ModelSettings()):
        raise derivative.refusal(path)
    return _model_entry(path, with_named_scheduler(model))


def _file_entry(path: Path, search: PartSearch) -> LibraryModel | None:
    contents, settings = contents_of(path), ModelSettings()
    if not contents.networks:
        return None
    if not contents.denoiser:
        part = contents.networks[0]
        if part.obstacle:
            raise Refused(f"{path} is {contents.title}, but {part.obstacle}.", USE_ANOTHER)
        return LibraryModel(path, "part", part.titled(part.layout.title))
    model = recognise(path, settings)
    if derivative := untrainable(derivative_in(model, settings), model, settings):
        raise derivative.refusal(path)
    model = with_expert_files(model, settings)
    if model.parts[model.spec.components.denoiser] != contents.denoiser:
        return LibraryModel(path, "part", f"Second expert of {model.spec.title}")
    return _model_entry(path, with_other_parts(model, settings, search))


def _model_entry(path: Path, model: ModelFolder) -> LibraryModel:
    title = title_of(model, ModelSettings()) + (", v-prediction" if model.predicts_v else "")
    if network := model.parts.get(model.spec.components.denoiser):
        title = network.titled(title)
    return LibraryModel(path, "model", title, model.spec.full_name, [*model.missing.values()])
