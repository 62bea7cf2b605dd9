"""Downloads a base model: only the files that training reads, into the folder of models."""

import functools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

# huggingface_hub loads its slow submodules on first use, and a local model needs none of them.
import huggingface_hub

from impasto.models.folder import INDEXES, SMALL_FILES, ModelFolder, choose_weights
from impasto.models.hub.storage import models_folder, repository_name
from impasto.models.specs import FamilySpec
from impasto_system.errors import Refused
from impasto_system.progress import Reporter

_KIND, _INSTEAD = "a diffusers model", "A diffusers folder works with no network."


def is_downloaded(model: ModelFolder) -> bool:
    try:
        model.check_complete()
    except Refused:
        return False
    return True


def cached_folders(spec: FamilySpec, component: str) -> list[Path]:
    """List a component's cached folders from the family's catalog models, this variant's first."""
    bases = (model for model in spec.models if not model.is_fine_tune)
    bases = (model for model in bases if model.variant == spec.variant or not spec.own_parts)
    models = sorted(bases, key=lambda model: model.variant != spec.variant)
    repositories = (models_folder() / repository_name(m.hub_id) for m in models)
    return [path for each in repositories for path in sorted(each.glob(f"snapshots/*/{component}"))]


def source_of_parts(spec: FamilySpec) -> str:
    """Return the hub id from which the parts that a model file lacks are downloaded."""
    return spec.base_model.hub_id


def fetch_description(hub_id: str) -> ModelFolder:
    """Download a model's index and main configs. Cached ones are used with no network."""
    if model := cached_description(hub_id):
        return model
    from impasto.models.hub import client

    # With no reporter to show a wait, a busy server is left to the library, which logs its waits.
    with client.explaining_failures(hub_id, _KIND, _INSTEAD):
        model = ModelFolder.open(client.download_first(hub_id, *INDEXES).parent)
        denoiser = model.spec.components.denoiser
        # The oldest pixel models keep all their files side by side.
        folders = model.subfolders(denoiser) if model.spec.subfolders else [denoiser, ""]
        usual, other = (str(PurePosixPath(folders[n], "config.json")) for n in (0, -1))
        client.download_first(hub_id, usual, other)
        if not model.spec.loads_as_bundled:
            client.download_first(
                hub_id, "scheduler/scheduler_config.json", "scheduler_config.json"
            )
    # The configs tell which variant it is.
    return ModelFolder.open(model.path)


def fetch_weights(hub_id: str, model: ModelFolder, reporter: Reporter) -> ModelFolder:
    if is_downloaded(model):
        return model
    # The repository may have moved on since its description was cached.
    latest = ModelFolder.open(fetch_components(hub_id, model, reporter))
    model = replace(model, path=latest.path, index=latest.index)
    model.check_complete()
    return model


def fetch_components(hub_id: str, model: ModelFolder, reporter: Reporter) -> Path:
    """Download the model's `wanted_files`, and return the folder that they are in."""
    from impasto.models.hub import client

    with client.explaining_failures(hub_id, _KIND, _INSTEAD):
        client.download(hub_id, functools.partial(wanted_files, model), reporter)
        return client.ask_hub(lambda: client.download_first(hub_id, *INDEXES), reporter).parent


def wanted_files(model: ModelFolder, names: Collection[str]) -> list[str]:
    """Choose configs, vocabularies and one set of weights; for a single file, only missing ones."""
    by_folder = defaultdict(list)
    for path in map(PurePosixPath, names):
        by_folder[str(path.parent)].append(path.name)
    wanted = set()
    for component in model.missing or model.spec.components.names():
        folder = next((name for name in model.subfolders(component) if name in by_folder), ".")
        files = [name for name in by_folder[folder] if name.endswith(SMALL_FILES)]
        weights = choose_weights(by_folder[folder], smallest=True)
        if weights and component not in model.parts and model.has_weights(component):
            files += weights.files
        wanted |= {str(PurePosixPath(folder, name)) for name in files}
    return sorted(wanted)


def cached_description(hub_id: str) -> ModelFolder | None:
    cached = (
        huggingface_hub.try_to_load_from_cache(hub_id, name, models_folder()) for name in INDEXES
    )
    if index := next((path for path in cached if isinstance(path, str)), None):
        try:
            model = ModelFolder.open(Path(index).parent)
            model.config(model.spec.components.denoiser)
            model.config("scheduler")
        except Refused:
            return None
        return model
    return None
