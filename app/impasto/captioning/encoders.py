"""Finds the text encoders on this computer that are whole vision-language models."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from impasto.captioning.models import known_encoders
from impasto.models import library
from impasto.models.folder import INDEX, ModelFolder
from impasto.models.hub.download import cached_folders
from impasto.models.single_file.parts import slot_of
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.single_file.recognition import contents_of
from impasto.models.specs import family_spec
from impasto_system.errors import Refused

ENCODER = "text_encoder"


def open_encoder(path: Path) -> ModelFolder | None:
    """Open a diffusers folder, its `text_encoder` or a ComfyUI file, or return None if it is none.

    Raises Refused for an encoder that cannot write captions.
    """
    root = path.parent if path.name == ENCODER else path
    model = ModelFolder.open(root) if (root / INDEX).is_file() else _with_file(path)
    if model is None:
        return None
    advice = "Choose another model."
    if (known := known_encoders().get(model.spec.name)) is None:
        raise Refused(f"{model.spec.title}'s text encoder cannot see pictures.", advice)
    names = model.tensors(ENCODER)
    if not any("visual." in name for name in names):
        raise Refused(f"The text encoder in {path} has no vision tower.", advice)
    if not (known.has_tied_head or "lm_head.weight" in names):
        raise Refused(f"The text encoder in {path} has no output head, so it cannot write.", advice)
    return model


def encoders_on_disk(base_model: str | None) -> dict[str, Path]:
    """Return a usable encoder of each family that has one: downloaded, or in the library."""
    found: dict[str, Path] = {}
    for path in _candidates(base_model):
        with contextlib.suppress(Refused):
            if model := open_encoder(path):
                found.setdefault(model.spec.name, path)
    return found


def _candidates(base_model: str | None) -> Iterator[Path]:
    for family in known_encoders():
        yield from cached_folders(family_spec(family), ENCODER)
    if base_model and (path := Path(base_model).expanduser().absolute()).exists():
        yield from (path, *library.files_near(path.parent))
    with contextlib.suppress(Refused):
        yield from library.files_in(library.library_folders())


def _with_file(path: Path) -> ModelFolder | None:
    """Return the blueprint of the family whose encoder the file holds, with that part filled."""
    try:
        networks = contents_of(path).networks if path.is_file() else ()
    except Refused:
        return None
    for family in known_encoders() if networks else ():
        model = blueprint_folder(family_spec(family))
        if network := next(filter(slot_of(model, ENCODER).takes, networks), None):
            return replace(model, parts={ENCODER: network})
    return None
