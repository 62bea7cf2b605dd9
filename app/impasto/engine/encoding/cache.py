"""Caches latents and text embeddings on disk, each under a digest of all that determines it."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import safetensors.torch

from impasto.engine.tensors import Tensors
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import free_bytes, remove_partial_files, write_atomically
from impasto_system.home import cache_folder
from impasto_system.progress import Reporter

FORMAT = 3
# Identifies an entry among those of its kind. It must be JSON-serialisable.
Key = tuple[object, ...]
# A tensor of this name marks an entry that serves only the run that made it.
PROVISIONAL = "provisional"


class CacheEntryLost(ImpastoError):
    def __init__(self) -> None:
        super().__init__(
            "Part of the cache was deleted or damaged during the run.",
            "The next start makes it again.",
        )


class Peers(Protocol):
    """The other ranks of a run, which share the work of filling a cache."""

    def own_part(self, keys: Sequence[Key]) -> Sequence[Key]:
        """Return the keys whose entries are this rank's to make."""

    def other_parts(self, keys: Sequence[Key], cache: "Cache") -> Iterator[tuple[Key, Tensors]]:
        """Yield the rest, once they are in `cache` too."""


class Cache:
    def __init__(self, kind: str, *shaped_by: object) -> None:
        self._folder = cache_folder() / "encoded" / kind
        self._shaped_by = (FORMAT, *shaped_by)

    def get(self, key: Key) -> Tensors | None:
        """Return None for an entry that is missing or damaged."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        content, checksum = stored[:-4], stored[-4:]
        return safetensors.torch.load(content) if content and checksum == _crc(content) else None

    def require(self, key: Key) -> Tensors:
        if (entry := self.get(key)) is None:
            raise CacheEntryLost
        entry.pop(PROVISIONAL, None)
        return entry

    def put(self, key: Key, tensors: Tensors) -> None:
        content = safetensors.torch.save({name: t.contiguous() for name, t in tensors.items()})
        write_atomically(self._path(key), content + _crc(content), durable=False)

    def fill(
        self,
        keys: Sequence[Key],
        encode: Callable[[Sequence[Key]], Iterable[tuple[Key, Tensors]]],
        reporter: Reporter,
        peers: Peers | None,
        note: Callable[[Key, Tensors], None] = lambda key, entry: None,
    ) -> None:
        """Encode and store the missing keys, and call `note` on every entry, old or new."""
        own, missing = peers.own_part(keys) if peers else keys, []
        for done, key in enumerate(own):
            reporter.progress("Checking the cache", done, len(own))
            if (entry := self.get(key)) is None or PROVISIONAL in entry:
                missing.append(key)
            else:
                note(key, entry)
        for key, entry in encode(missing):
            self.put(key, entry)
            note(key, entry)
        if peers:
            for done, (key, entry) in enumerate(peers.other_parts(keys, self)):
                reporter.progress("Collecting from the other GPUs", done, len(keys) - len(own))
                note(key, entry)

    def require_room(self, size: float, what: str) -> None:
        """Refuse to start if the cache's drive has less than `size` bytes free."""
        if size > (free := free_bytes(self._folder)):
            raise Refused(
                f"Caching {what} needs {size / 2**20:,.0f} MiB in {cache_folder()}, and "
                f"{free / 2**20:,.0f} MiB are free.",
                "Free some space on that drive, or move the cache folder to a larger one.",
                action("free what earlier runs cached", "cache clear"),
            )

    def _path(self, key: Key) -> Path:
        digest = hashlib.sha256(json.dumps([self._shaped_by, key]).encode()).hexdigest()
        return self._folder / digest[:2] / digest[2:40]


def remove_unfinished_entries(run: RunFolder) -> None:
    """Delete what killed engines left, unless another run may be writing to the cache."""
    if any(other != run and other.is_alive() for other in history.known_runs()):
        return
    for folder in (cache_folder() / "encoded").glob("*/??"):
        with contextlib.suppress(OSError):
            remove_partial_files(folder)


def _crc(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
