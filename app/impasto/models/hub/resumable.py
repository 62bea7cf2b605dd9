"""Downloads a large file into the Hugging Face cache so that it can continue after any break.

huggingface_hub gives each attempt a new temporary file, so a pause, a crash or a lost connection
would cost all the gigabytes so far. This fills the cache's blob itself; the library then finds
it there and only links it.
"""

import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from filelock import FileLock, Timeout
from huggingface_hub import constants, errors, utils
from tqdm import tqdm

from impasto.models.hub.storage import models_folder, repository_name
from impasto.models.hub.token import token_for_downloads
from impasto_system.errors import ImpastoError
from impasto_system.files import WriteFailed, rename
from impasto_system.retry_after import ServerBusy

_PARTIAL = ".impasto.incomplete"
# Waits after attempts in a row that brought nothing new.
_RETRY_SECONDS = (0, 1, 2, 4, 8)
# A pause is noticed only between chunks, so a stalled connection must time out soon.
_TIMEOUT_SECONDS = 20


class _HiddenBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(disable=True)


def partial_bytes(hub_id: str) -> int:
    return sum(path.stat().st_size for path in _blobs_folder(hub_id).glob(f"*{_PARTIAL}"))


def download_whole(hub_id: str, name: str, revision: str | None = None) -> Path:
    """Download a file in one attempt, or only link it if its blob is there."""
    path = huggingface_hub.hf_hub_download(
        hub_id,
        name,
        revision=revision,
        cache_dir=models_folder(),
        token=token_for_downloads(),
        tqdm_class=_HiddenBar,
    )
    return Path(path)


def download(hub_id: str, name: str, report: Callable[[int], None], revision: str | None) -> None:
    """Download one file. `report` is told how many bytes are there, and may raise."""
    url = huggingface_hub.hf_hub_url(hub_id, name, revision=revision)
    remote = huggingface_hub.get_hf_file_metadata(url, token_for_downloads())
    size, digest, blobs = remote.size or 0, remote.etag or "", _blobs_folder(hub_id)
    is_cached = (blobs.parent / "snapshots" / str(remote.commit_hash) / name).is_file()
    # Only what has a checksum can be joined from pieces safely. All weights on the hub have one.
    has_checksum = re.fullmatch(r"[0-9a-f]{64}", digest)
    if is_cached or not (has_checksum and 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE):
        download_whole(hub_id, name, revision)
        return
    blob, partial, lock = blobs / digest, blobs / f"{digest}{_PARTIAL}", _lock(blobs, digest)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.25)
        except Timeout:  # Another run is fetching the same file.
            report(_size(partial))
    try:
        if not blob.exists():
            url = huggingface_hub.hf_hub_url(hub_id, name, revision=remote.commit_hash)
            _fill(partial, url, size, report)
            _verify(partial, digest, name)
            rename(partial, blob)
        if not download_whole(hub_id, name, revision).is_symlink():
            # Where links are not allowed, as on most Windows machines, the library made a copy.
            blob.unlink()
    finally:
        lock.release()


def _blobs_folder(hub_id: str) -> Path:
    return models_folder() / repository_name(hub_id) / "blobs"


def _lock(blobs: Path, digest: str) -> FileLock:
    locks = blobs.parent.parent / ".locks" / blobs.parent.name
    for folder in (blobs, locks):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WriteFailed(folder, error) from error
    return FileLock(locks / f"{digest}.impasto.lock")


def _fill(partial: Path, url: str, size: int, report: Callable[[int], None]) -> None:
    failures = 0
    while (before := _size(partial)) < size:
        report(before)
        try:
            _append(partial, url, report)
            if _size(partial) <= before:
                raise ConnectionError("the server sent nothing new")
        except Exception as error:  # The hub's transports share no base class.
            failures = 0 if _size(partial) > before else failures + 1
            if failures == len(_RETRY_SECONDS) or not _is_transient(error):
                raise
            time.sleep(_RETRY_SECONDS[failures])


def _append(partial: Path, url: str, report: Callable[[int], None]) -> None:
    headers = utils.build_hf_headers(token=token_for_downloads())  # type: ignore[attr-defined]
    headers |= {"Range": f"bytes={_size(partial)}-", "Accept-Encoding": "identity"}
    # The client drops the token when it is sent on to another host.
    with huggingface_hub.get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
    ) as response:
        huggingface_hub.hf_raise_for_status(response)
        try:
            # A server that knows no ranges sends the whole file again.
            with partial.open("ab" if response.status_code == 206 else "wb") as file:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    report(file.tell())
        except OSError as error:
            raise WriteFailed(partial, error) from error


def _is_transient(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code == 408 or error.response.status_code >= 500
    return not isinstance(error, ImpastoError | ServerBusy)


def _verify(partial: Path, digest: str, name: str) -> None:
    with partial.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != digest:
        partial.unlink()
        raise ImpastoError(f"{name} arrived damaged, and was thrown away.", "Try again.")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
