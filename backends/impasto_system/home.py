"""Where Impasto keeps its own state: under `IMPASTO_HOME`, or in the platform's usual folders."""

import contextlib
import os
from pathlib import Path

import platformdirs

from impasto_system.errors import Refused
from impasto_system.places import Places


def data_folder() -> Path:
    """Return the folder of environments, settings and the queue."""
    return _chosen_home() or platformdirs.user_data_path("Impasto", appauthor=False)


def places() -> Places:
    return Places(data_folder())


def cache_folder() -> Path:
    """Return the cache folder, all of whose contents can be rebuilt.

    While one that was moved is not there, as on an unplugged drive, the usual one stands in.
    """
    with contextlib.suppress(Refused):
        if (moved := places().read("cache").folder) and os.path.isdir(moved):  # noqa: PTH112
            return Path(moved)
    return usual_cache_folder()


def usual_cache_folder() -> Path:
    if home := _chosen_home():
        # IMPASTO_HOME may already hold the user's own `cache`, which clearing must not delete.
        return home / "cache" / "impasto"
    return platformdirs.user_cache_path("Impasto", appauthor=False)


def _chosen_home() -> Path | None:
    chosen = os.environ.get("IMPASTO_HOME")
    return Path(chosen).expanduser().absolute() if chosen else None
