"""The folder of downloaded models, which is laid out as Hugging Face's cache."""

import dataclasses
import os
import shutil
import tomllib
from functools import cache
from pathlib import Path

from impasto.models.specs import catalog_models, training_adapters
from impasto_resources import RESOURCES
from impasto_system.copying import files_at
from impasto_system.errors import Refused
from impasto_system.home import places


def models_folder() -> Path:
    moved = places().read("models").folder
    return Path(moved) if moved else usual_models_folder()


def usual_models_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def require_connected() -> None:
    """Refuse to download while the folder's drive is away, since the models may well be on it."""
    if (moved := places().read("models").folder) and not os.path.isdir(moved):  # noqa: PTH112
        raise Refused(
            f"The folder of models, {moved}, is not there.",
            "Connect its drive, or move the models folder to another place.",
        )


def repository_name(hub_id: str) -> str:
    return f"models--{hub_id.replace('/', '--')}"


def hub_id_of(repository: Path) -> str:
    return repository.name.removeprefix("models--").replace("--", "/")


@cache
def pinned_revisions() -> dict[str, str]:
    """Return the commit to download of each Hugging Face id that has one."""
    return dict(tomllib.loads((RESOURCES / "revisions.toml").read_text("utf-8"))["revisions"])


def known_hub_ids() -> set[str]:
    """Return the ids of the base models, adapters, captioners and judges that Impasto offers."""
    adapters = {source.rpartition("/")[0] for source in training_adapters()}
    return {model.hub_id for model in catalog_models().values()} | adapters | {*pinned_revisions()}


def files_of(repository: Path) -> list[Path]:
    """List the files that make a copy without links, as the library has it on Windows."""
    files = list(files_at(repository))
    blobs = repository / "blobs"
    linked = {file.resolve() for file in files if file.parent != blobs}
    return [file for file in files if file.parent != blobs or file.resolve() not in linked]


def delete_repositories(folder: Path, repositories: list[Path]) -> None:
    import huggingface_hub

    # The library knows which of the blobs that repositories share are still needed.
    found, names = huggingface_hub.scan_cache_dir(folder), {each.name for each in repositories}
    for each in found.repos:
        if each.repo_path.name in names and not (folder / each.repo_path.name).is_symlink():
            commits = [revision.commit_hash for revision in each.revisions]
            dataclasses.replace(found, repos=frozenset([each])).delete_revisions(*commits).execute()
    for repository in repositories:
        if repository.is_symlink():
            repository.unlink()
        elif repository.exists():
            shutil.rmtree(repository)
        shutil.rmtree(folder / ".locks" / repository.name, ignore_errors=True)
