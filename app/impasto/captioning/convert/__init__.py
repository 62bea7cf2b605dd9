"""Turns a prose model's safetensors weights into ONNX graphs, once. It needs no torch."""

import contextlib
import hashlib
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from impasto_system.files import WriteFailed, rename
from impasto_system.home import cache_folder
from impasto_system.progress import Reporter

# Part of the cache folder's name: raise it whenever the graphs change.
FORMAT = 1
_STAGE = "Converting the model to ONNX (only once)"


def conversions_folder() -> Path:
    return cache_folder() / "captioning"


def converted(source: Path, reporter: Reporter) -> Path:
    """Return the folder of ONNX graphs for `source`, converting it atomically on first use."""
    folder = conversions_folder() / f"onnx{FORMAT}-{_identity(source)}"
    if folder.is_dir():
        return folder
    from impasto.captioning.convert.smolvlm import write_graphs

    unfinished = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        while not lock.is_locked:
            reporter.progress(_STAGE)
            with contextlib.suppress(Timeout):
                lock.acquire(timeout=0.25)
        try:
            if not folder.is_dir():
                unfinished.mkdir(exist_ok=True)
                write_graphs(source, unfinished, lambda *count: reporter.progress(_STAGE, *count))
                rename(unfinished, folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise WriteFailed(folder, error) from error
    return folder


def _identity(source: Path) -> str:
    digest = hashlib.sha256((source / "config.json").read_bytes())
    for file in sorted(source.glob("*.safetensors")):
        stat = file.stat()
        digest.update(ascii((str(file.resolve()), stat.st_size, stat.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]
