"""Writes a full fine-tune. Where the disk has hard links, that takes no more space."""

import os
import shutil
import uuid
from pathlib import Path

from impasto.runs.checkpoints import Saved
from impasto_common.files import PARTIAL_SUFFIX, replacing


def export_denoiser(saved: Saved, path: Path) -> None:
    """The denoiser alone, under diffusers' names."""
    _link_or_copy(saved.path, path)


def _link_or_copy(source: Path, path: Path) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(source.resolve(), partial)
        partial.replace(path)
    except OSError:
        with replacing(path) as copy, source.open("rb") as original:
            shutil.copyfileobj(original, copy, 2**24)
    finally:
        # Renaming one link of a file over another leaves both.
        partial.unlink(missing_ok=True)
