"""Where Impasto keeps its own state: under `IMPASTO_HOME`, or in the platform's usual folders."""

import os
from pathlib import Path

import platformdirs


def data_folder() -> Path:
    """Return the folder of environments, settings and the queue."""
    return _chosen_home() or platformdirs.user_data_path("Impasto", appauthor=False)


def cache_folder() -> Path:
    """Return the folder of what can be deleted at the cost of time alone."""
    if home := _chosen_home():
        # The home may be any folder, with a `cache` of its owner's. Ours is cleared whole.
        return home / "cache" / "impasto"
    return platformdirs.user_cache_path("Impasto", appauthor=False)


def _chosen_home() -> Path | None:
    chosen = os.environ.get("IMPASTO_HOME")
    return Path(chosen).expanduser().absolute() if chosen else None
