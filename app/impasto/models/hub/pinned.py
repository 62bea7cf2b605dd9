"""Keeps the models that caption, mask and judge at one revision, so that their results repeat."""

import contextlib
import functools
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub

from impasto.models.hub import resumable
from impasto.models.hub.rate_limits import ask_hub
from impasto.models.hub.token import token_for_downloads
from impasto_resources import RESOURCES
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter


@functools.cache
def pinned_revisions() -> dict[str, str]:
    """Commits, by Hugging Face id."""
    return dict(tomllib.loads((RESOURCES / "revisions.toml").read_text("utf-8"))["revisions"])


def cached_snapshots(hub_id: str) -> Iterator[Path]:
    """The pinned revision, then `main` as it was once downloaded. Either may be incomplete."""
    for revision in dict.fromkeys((pinned_revisions().get(hub_id), None)):
        with contextlib.suppress(OSError):
            yield Path(
                huggingface_hub.snapshot_download(
                    hub_id, revision=revision, local_files_only=True, allow_patterns=[]
                )
            )


def download_pinned(
    hub_id: str, download: Callable[[str | None], None], reporter: Reporter
) -> None:
    """Call `download` with the revision to fetch. None stands for `main`."""
    from huggingface_hub.errors import RevisionNotFoundError

    if revision := pinned_revisions().get(hub_id):
        try:
            return download(revision)
        except RevisionNotFoundError:
            # A publisher may squash its history, and a mirror may have only the newest.
            reporter.notice(
                f"The server lacks revision {revision[:7]} of {hub_id}, so its newest is used."
            )
    return download(None)


_FILES = ("model.safetensors", "config.json")
_STAGE = "Downloading the model that judges likeness"


def fetch_judge_model(name: str, reporter: Reporter) -> Path | None:
    """Return its folder, or None for "none". What is in the cache is used with no network."""
    if name == "none":
        return None
    if (folder := Path(name).expanduser()).is_dir():
        return folder

    def download(revision: str | None) -> None:
        token, report = token_for_downloads(), functools.partial(reporter.progress, _STAGE)
        for file in _FILES:
            call = functools.partial(resumable.download, name, file, token, report, revision)
            ask_hub(call, reporter)

    if not _cached(name):
        download_pinned(name, download, reporter)
    if cached := _cached(name):
        return cached
    raise ImpastoError(f"{name} changed while it was being downloaded.", "Try again.")


def _cached(hub_id: str) -> Path | None:
    whole = (f for f in cached_snapshots(hub_id) if all((f / file).is_file() for file in _FILES))
    return next(whole, None)
