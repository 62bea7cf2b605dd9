"""Decodes a folder's files and their parts, except those that its index already knows."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.folders.fitting import misfit
from impasto.dataset.folders.index import Measured, load_index, save_index, stamp_of
from impasto.dataset.media.animations import measure_animation
from impasto.dataset.media.appearance import JUDGED_SIZE, Appearance, appearance_of_part, examine
from impasto.dataset.media.clips import measure_clip
from impasto.dataset.media.digests import file_digest
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.parts import Part, content_digest, read_part
from impasto.dataset.media.pictures import UnusablePicture, open_file, reading_clip, unreadable
from impasto_system.progress import Reporter
from impasto_system.threads import map_in_threads


class Measurement(NamedTuple):
    whole: Measured
    parts: dict[Part, Appearance | UnusablePicture]  # Of those that fit the file.


def measure_files(
    root: Path, files: Mapping[str, Sequence[Part]], clips: bool, reporter: Reporter
) -> dict[str, Measurement | UnusablePicture]:
    """Measure files, given by path with their parts. Without `clips`, clips are passed over."""
    measurer = _Measurer(root, files, reporter)
    paths = [path for path in files if clips or not is_clip(path)]
    try:
        measurer.measure_files(paths, clips)
        measurer.measure_parts([path for path in paths if path in measurer.index])
    finally:
        if measurer.has_news:  # A cancelled scan keeps what it has done.
            save_index(root, measurer.index)
    return {path: measurer.result(path) for path in paths}


def measure_file(file: Path, clips: bool = True) -> Measured | UnusablePicture:
    timing = None
    try:
        stamp = stamp_of(file.stat())
        # Hash before decoding, so that a file saved in between fails the later digest check.
        with open_file(file):
            digest = file_digest(file)
        if is_clip(file.name):
            with reading_clip(file):
                timing = measure_clip(file)
        size, appearance = examine(file)
        if clips and appearance.animated:
            timing = measure_animation(file)
    except UnusablePicture as error:
        return _without_traceback(file, error)
    except OSError as error:
        return unreadable(file, error)
    return Measured(stamp, size, digest, appearance, timing, parts={})


class _Measurer:
    def __init__(self, root: Path, files: Mapping[str, Sequence[Part]], reporter: Reporter) -> None:
        self._root, self._files, self._reporter = root, files, reporter
        self.index = {path: known for path, known in load_index(root).items() if path in files}
        self.has_news = False
        # Failures are not kept in the index, since their cause may be temporary.
        self._failures: dict[tuple[str, Part | None], UnusablePicture] = {}

    def measure_files(self, paths: Sequence[str], clips: bool) -> None:
        stale = [p for p in paths if not _is_current(self._root / p, self.index.get(p), clips)]
        results = map_in_threads(lambda path: measure_file(self._root / path, clips), stale)
        with contextlib.closing(results):
            for done, (path, result) in enumerate(zip(stale, results, strict=True), start=1):
                if isinstance(result, Measured):
                    self.index[path] = result
                else:
                    self._failures[path, None] = result
                    self.index.pop(path, None)
                self.has_news = True
                self._reporter.progress("Checking pictures", done, len(stale))

    def measure_parts(self, paths: Sequence[str]) -> None:
        unseen = [
            (path, part, key)
            for path in paths
            for part, key in self._fitting(path)
            if key not in self.index[path].parts
        ]
        results = map_in_threads(lambda task: self._examine(*task[:2]), unseen)
        with contextlib.closing(results):
            for done, ((path, part, key), result) in enumerate(zip(unseen, results, strict=True)):
                if isinstance(result, Appearance):
                    self.index[path].parts[key] = result
                else:
                    self._failures[path, part] = result
                self.has_news = True
                self._reporter.progress("Checking crops and cuts", done + 1, len(unseen))

    def result(self, path: str) -> Measurement | UnusablePicture:
        if failure := self._failures.get((path, None)):
            return failure
        whole, fitting = self.index[path], self._fitting(path)
        parts = {
            part: self._failures.get((path, part)) or whole.parts[key] for part, key in fitting
        }
        return Measurement(whole, parts)

    def _fitting(self, path: str) -> Iterator[tuple[Part, str]]:
        """Yield the parts that fit a file, each with the digest of its content."""
        whole = self.index[path]
        for part in self._files[path]:
            if not misfit(part, whole.size, whole.timing if is_clip(path) else None):
                yield part, content_digest(whole.digest, part)

    def _examine(self, path: str, part: Part) -> Appearance | UnusablePicture:
        file = self._root / path
        try:
            picture = read_part(file, part, JUDGED_SIZE)
        except UnusablePicture as error:
            return _without_traceback(file, error)
        return appearance_of_part(picture, self.index[path].appearance)


def _is_current(file: Path, known: Measured | None, clips: bool) -> bool:
    if not known or not known.stamp or (clips and known.appearance.animated and not known.timing):
        return False
    try:
        return known.stamp == stamp_of(file.stat())
    except OSError:
        return False


def _without_traceback(file: Path, error: UnusablePicture) -> UnusablePicture:
    """Copy an error, since its traceback would keep the pixels in memory."""
    return UnusablePicture(file, error.problem, error.advice, *error.actions)
