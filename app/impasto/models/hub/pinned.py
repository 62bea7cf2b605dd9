"""Pins the captioning, masking and judging models to one revision, so results are repeatable."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RevisionNotFoundError

from impasto.models.hub.client import STAGE, FileChooser, download, explaining_failures
from impasto.models.hub.storage import models_folder, pinned_revisions
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Reporter

_INSTEAD = "Or download it yourself from huggingface.co/{}, and give its folder as the model."
_JUDGE_FILES = ("model.safetensors", "config.json")


def fetch_pinned(hub_id: str, choose: FileChooser, reporter: Reporter, stage: str = STAGE) -> Path:
    """Return a folder with the chosen files. What is in the cache is used with no network.

    `choose` may raise Refused if the files that it is offered make no model.
    """
    if folder := cached_snapshot(hub_id, choose):
        return folder
    revision = pinned_revisions().get(hub_id)
    with explaining_failures(hub_id, "a model", _INSTEAD.format(hub_id)):
        try:
            download(hub_id, choose, reporter, stage, revision)
        except RevisionNotFoundError:
            if revision is None:
                raise
            # A publisher may squash its history, and a mirror may have only the newest.
            reporter.notice(
                f"The server lacks revision {revision[:7]} of {hub_id}, so its newest is used."
            )
            download(hub_id, choose, reporter, stage)
    if folder := cached_snapshot(hub_id, choose):
        return folder
    raise ImpastoError(f"{hub_id} changed while it was being downloaded.", "Try again.")


def fetch_judge_model(name: str, reporter: Reporter) -> Path | None:
    """Return the folder of the model that judges likeness, or None for "none"."""
    if name == "none":
        return None
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    stage = "Downloading the model that judges likeness"
    return fetch_pinned(name, lambda _: _JUDGE_FILES, reporter, stage)


def cached_snapshot(hub_id: str, choose: FileChooser) -> Path | None:
    """Find the chosen files at the pinned revision, or in `main` as it was once downloaded."""
    for revision in dict.fromkeys((pinned_revisions().get(hub_id), None)):
        try:
            snapshot = huggingface_hub.snapshot_download(
                hub_id,
                revision=revision,
                cache_dir=models_folder(),
                local_files_only=True,
                allow_patterns=[],
            )
            files = filter(Path.is_file, Path(snapshot).rglob("*"))
            names = {file.relative_to(snapshot).as_posix() for file in files}
            if names.issuperset(choose(sorted(names))):
                return Path(snapshot)
        except (OSError, Refused):
            continue
    return None
