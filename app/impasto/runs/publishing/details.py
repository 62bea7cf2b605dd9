"""What the user says about a published adapter, what is suggested, and what is remembered."""

import contextlib
import re
from dataclasses import dataclass, replace
from typing import Self

from pydantic import BaseModel

from impasto.adapters.metadata import holds_any
from impasto.models.public_names import catalog_ancestor, hub_id_of
from impasto.models.specs import CatalogModel, family_spec
from impasto.runs.checkpoints import CheckpointMetadata
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.export import private_names
from impasto.runs.publishing.licences import BASE, binds_derived_models, licence_id, licence_warning
from impasto.settings.overrides import BadSetting
from impasto.settings.project_paths import project_of
from impasto.settings.schema import Settings
from impasto.settings.values import as_file_name, is_hub_id
from impasto_system.errors import ImpastoError
from impasto_system.home import data_folder
from impasto_system.store import DamagedStore, Store
from impasto_system.text import nfc, valid_unicode

_LONGEST = {"name": 100, "author": 100, "base_model": 100, "triggers": 500, "description": 10_000}


@dataclass(frozen=True)
class Details:
    """The texts as they are typed. All of them get shared."""

    name: str
    author: str = ""
    description: str = ""
    licence: str = BASE
    # With commas between them.
    triggers: str = ""
    # A hub id or a name. Empty if only the family is known.
    base_model: str = ""

    @property
    def stem(self) -> str:
        """The file's name, which can stand in a link and in a prompt's `<lora:NAME:1>`."""
        name = re.sub(r"(?i)\.safetensors$", "", self.name)
        return as_file_name(re.sub(r"[^\w.]+", "-", name).strip("-"))

    @property
    def trigger_words(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(str.strip, self.triggers.split(",")))))

    def ancestor(self, family: str) -> CatalogModel:
        """Return the catalog's model whose licence applies."""
        return catalog_ancestor(self.base_model, family_spec(family))

    def licence_notes(self, family: str) -> list[str]:
        """List what the user has to check about the licence."""
        base = self.ancestor(family)
        unknown = f"Impasto knows only the licence of {base.title}. Check your base model's own."
        notes = licence_warning(self.licence, base), self.base_model != base.hub_id and unknown
        return [note for note in notes if note]

    def checked(self) -> Self:
        """Return the details without stray spaces and control characters. Raises BadSetting."""
        texts = {key: one_line(getattr(self, key)) for key in _LONGEST}
        texts["description"] = "\n".join(filter(None, map(one_line, self.description.splitlines())))
        for key, longest in _LONGEST.items():
            if len(texts[key]) > longest:
                cause = f"The text for the {key.replace('_', ' ')} is too long."
                raise BadSetting(key, cause, f"Use at most {longest:,} characters.")
        base = texts["base_model"].removeprefix("https://huggingface.co/").rstrip("/")
        if re.search(r"[\\/]", base) and not is_hub_id(base):
            advice = "Give the name that others know it by, or its Hugging Face id."
            raise BadSetting("base_model", "The base model is named by a path.", advice)
        details = replace(self, **texts | {"base_model": base, "licence": licence_id(self.licence)})
        if not re.search(r"\w", details.stem):
            raise BadSetting("name", "The name has no letter or digit.", "Give it a name.")
        return details


class _Remembered(BaseModel):
    author: str = ""
    licence: str = BASE


def one_line(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", nfc(valid_unicode(text))).split())


def suggest_details(run: RunFolder, settings: Settings, metadata: CheckpointMetadata) -> Details:
    """Fill in what is known and public, with the author and the licence of the last time."""
    spec, last = family_spec(metadata.family), _recall(run)
    hub_id = hub_id_of(settings.model.source or "", spec)
    name = settings.save.name
    if not name or holds_any(name, private_names(run, settings)):
        # ComfyUI calls an embedding by its file's name.
        suffix = [] if metadata.method == "embedding" else [spec.name]
        name = "-".join([*(metadata.triggers[:1] or [metadata.method]), *suffix])
    # A licence that suited another base model may grant more than this one allows.
    is_bound = binds_derived_models(catalog_ancestor(hub_id, spec))
    return Details(
        name=name,
        author=last.author,
        licence=BASE if is_bound else last.licence,
        triggers=", ".join(metadata.triggers),
        base_model=hub_id or "",
    )


def remember_details(run: RunFolder, details: Details, chose_licence: bool) -> None:
    """Store for the run's project the author, and the licence if the user chose one."""
    licence = details.licence if chose_licence else _recall(run).licence
    # The folder is made by now, so neither a full drive nor a later release's file is an error.
    with contextlib.suppress(ImpastoError, OSError):
        with contextlib.suppress(DamagedStore):
            _store(run).read(dict)
        _store(run).write(_Remembered(author=details.author, licence=licence).model_dump())


def _recall(run: RunFolder) -> _Remembered:
    with contextlib.suppress(ImpastoError, OSError):
        if last := _store(run).read(_Remembered.model_validate):
            return _Remembered(author=last.author, licence=licence_id(last.licence))
    return _Remembered()


def _store(run: RunFolder) -> Store:
    return Store((project_of(run.path) or data_folder()) / "publishing.json")
