"""Each picture's loss in the latest run that trained on the gallery's folders."""

import contextlib
import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from impasto.dataset.folders.scan import MediaFile
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

# Runs, the latest first, each with the size of its log, which grows as it trains.
Candidates = tuple[tuple[Path, int], ...]
_MOST_RUNS = 5


@dataclass(frozen=True)
class Losses:
    run: str = ""
    # By root, name and content, so that a picture that was replaced or cropped anew has none.
    by_picture: dict[tuple[str, str, str], float] = field(default_factory=dict)

    def of(self, entry: MediaFile) -> float | None:
        return self.by_picture.get((str(entry.folder.path), entry.name, entry.content_digest or ""))

    def label(self, entry: MediaFile) -> str:
        return "" if (loss := self.of(entry)) is None else f"Loss {loss:.2f}"

    def sentence(self, entry: MediaFile) -> str:
        return (label := self.label(entry)) and f"{label} in the run {self.run}, where 1 is usual."


def runs_on(roots: Collection[str]) -> Candidates:
    found: list[tuple[Path, int]] = []
    for run in history.known_runs():
        with contextlib.suppress(ImpastoError, OSError):
            if run.pictures.exists() and _roots(run, run.config.stat().st_mtime_ns) & set(roots):
                found.append((run.path, run.events.stat().st_size))
        if len(found) == _MOST_RUNS:
            break
    return tuple(found)


@functools.lru_cache(4096)
def _roots(run: RunFolder, _changed: int) -> set[str]:
    return {str(folder.path) for folder in run.settings().data.folders}


def read_losses(candidates: Candidates, _reporter: Reporter) -> Losses:
    """Read the first run that has any. A long run takes seconds, so call this in a worker."""
    from impasto.runs.picture_losses import picture_losses  # Lazy, for a fast start.

    for path, _size in candidates:
        with contextlib.suppress(ImpastoError):
            ranked = picture_losses(RunFolder(path))
            losses = {(root, p.name, p.content_digest): loss for root, p, loss, _ in ranked}
            return Losses(path.name, losses)
    return Losses()
