"""Finds the pictures that do not belong in their folder, with the likeness model in a worker."""

import contextlib
import hashlib
import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from impasto.dataset.folders.health import Finding, outlier_finding
from impasto.dataset.folders.outliers import LEAST_PICTURES, find_outliers
from impasto.dataset.folders.scan import MediaFile
from impasto.dataset.media.pictures import READER_VERSION, UnusablePicture
from impasto.machine.folder_users import using_folders
from impasto_installers.engines import CardUnusable, choose_engine
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed, replacing
from impasto_system.home import cache_folder
from impasto_system.progress import Reporter
from impasto_system.threads import map_in_threads
from impasto_system.worker import Worker, WorkerFailed

# The size that the model sees.
_SIZE = 224, 224
_SECONDS_BETWEEN_SAVES = 60
_GRACE_SECONDS = 2

# By content digest.
_Vectors = dict[str, np.ndarray]


def check_likeness(items: Iterable[MediaFile], model: str, reporter: Reporter) -> Finding:
    """Compare usable items within each folder. The finding has no files if they all belong."""
    if model == "none":
        cause = "This needs the model that judges likeness, and judge.model is none."
        raise Refused(cause, "Set it back to its default.")
    if not (folders := _comparable(items)):
        cause = f"It takes {LEAST_PICTURES} different pictures in a folder to tell what belongs."
        raise Refused(cause, "Look through them yourself.")
    outliers = []
    for root, copies in folders.items():
        vectors = _read_cache(cache := _cache_file(root, model))
        if missing := {digest: own[0] for digest, own in copies.items() if digest not in vectors}:
            _describe(missing, model, vectors, cache, reporter)
        digests = [digest for digest in copies if digest in vectors]
        reporter.progress("Comparing the pictures")
        rows = find_outliers(np.array([vectors[digest] for digest in digests], np.float32))
        outliers += [item for row in rows for item in copies[digests[row]]]
    return outlier_finding(outliers)


def left_to_describe(items: Iterable[MediaFile], model: str) -> int | None:
    """Count the pictures that are new since the last check, or return None if there was none."""
    folders = _comparable(items)
    known = {root: _read_cache(_cache_file(root, model)) for root in folders}
    if not any(known.values()):
        return None
    return sum(len(folders[root].keys() - known[root].keys()) for root in folders)


def _comparable(items: Iterable[MediaFile]) -> dict[Path, dict[str, list[MediaFile]]]:
    """Group by folder and content. Regularisation pictures are meant to differ."""
    folders: dict[Path, dict[str, list[MediaFile]]] = defaultdict(lambda: defaultdict(list))
    for item in items:
        if (digest := item.content_digest) and not item.folder.regularisation:
            folders[item.folder.path][digest].append(item)
    return {root: copies for root, copies in folders.items() if len(copies) >= LEAST_PICTURES}


def _describe(
    missing: Mapping[str, MediaFile], model: str, vectors: _Vectors, cache: Path, reporter: Reporter
) -> None:
    """Add to `vectors` and to the cache, which keeps what a cancelled job has done."""
    saved = time.monotonic()
    try:
        with (
            using_folders("likeness"),
            _started(model, reporter) as worker,
            contextlib.closing(map_in_threads(_pixels, list(missing.values()), 1)) as pictures,
        ):
            for done, (digest, pixels) in enumerate(zip(missing, pictures, strict=True)):
                reporter.progress("Looking at the pictures", done, len(missing))
                if pixels:
                    vectors[digest] = np.array(worker.call("describe", _SIZE, pixels), np.float16)
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    _write_cache(cache, vectors)
                    saved = time.monotonic()
    finally:
        _write_cache(cache, vectors)


def _pixels(item: MediaFile) -> bytes | None:
    try:
        return item.read(_SIZE).convert("RGB").resize(_SIZE).tobytes()
    except UnusablePicture:  # It has changed since the scan. The next scan says so.
        return None


@contextlib.contextmanager
def _started(model: str, reporter: Reporter) -> Iterator[Worker]:
    try:
        engine = choose_engine(None, None)
    except CardUnusable:  # The card is not needed.
        engine = choose_engine("cpu", None)
    worker = Worker.under(
        engine.python, "impasto.engine.judging", log=subprocess.DEVNULL, detached=True
    )
    try:
        worker.call("start", model, engine.backend, engine.gpu, reporter=reporter)
        yield worker
    except WorkerFailed as failure:
        raise ImpastoError(
            f"The likeness model ended unexpectedly. {failure.cause}",
            "Try again: it goes on where it stopped.",
            action("check this machine", "doctor"),
        ) from failure
    finally:
        worker.close(_GRACE_SECONDS)


def _cache_file(root: Path, model: str) -> Path:
    name = hashlib.sha256(os.fsencode(f"{READER_VERSION} {model} {root.resolve()}")).hexdigest()
    return cache_folder() / "scans" / f"{name[:32]}.likeness"


def _read_cache(file: Path) -> _Vectors:
    try:
        with file.open("rb") as content, np.load(content) as stored:
            return dict(zip(stored["digests"].astype(str).tolist(), stored["vectors"], strict=True))
    except (OSError, EOFError, ValueError, KeyError, BadZipFile):
        return {}


def _write_cache(file: Path, vectors: _Vectors) -> None:
    # A full or read-only cache costs time at the next check, and is no reason to fail this one.
    with contextlib.suppress(WriteFailed), replacing(file, durable=False) as content:
        np.savez(content, digests=np.array([*vectors], "S"), vectors=np.array([*vectors.values()]))
