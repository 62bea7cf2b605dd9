"""Where Impasto keeps its own state: under `IMPASTO_HOME`, or in the platform's usual folders."""

import os
from pathlib import Path

import platformdirs


def _chosen_home() -> Path | None:
    chosen = os.environ.get("IMPASTO_HOME")
    return Path(chosen).expanduser().absolute() if chosen else None


def data_folder() -> Path:
    """Environments, settings and the queue."""
    return _chosen_home() or platformdirs.user_data_path("Impasto", appauthor=False)


def cache_folder() -> Path:
    """What can be deleted at the cost of time alone."""
    home = _chosen_home()
    return home / "cache" if home else platformdirs.user_cache_path("Impasto", appauthor=False)
