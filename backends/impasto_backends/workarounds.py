"""Switches that stay off until a run has failed without them."""

import json
from pathlib import Path
from typing import Literal

from impasto_backends.host import Host
from impasto_system.documents import load_json
from impasto_system.files import write_atomically

Workaround = Literal["no-hipblaslt", "no-miopen"]
FORMAT = 1


def workarounds_file(host: Host) -> Path:
    return host.cache_folder() / "workarounds.json"


def remembered(host: Host) -> set[str]:
    """A file that cannot be understood costs one more failure, so it counts as empty."""
    try:
        stored = load_json(host.read_text(workarounds_file(host)) or "")
        return set(map(str, stored["workarounds"])) if stored["format"] == FORMAT else set()
    except (ValueError, KeyError, TypeError):
        return set()


def remember(host: Host, workaround: Workaround) -> bool:
    """Whether it is new."""
    known = remembered(host)
    if workaround in known:
        return False
    stored = {"format": FORMAT, "workarounds": sorted({*known, workaround})}
    write_atomically(workarounds_file(host), json.dumps(stored))
    return True
