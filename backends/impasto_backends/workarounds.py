"""Stores the workarounds that are turned on after a run has failed without them."""

from typing import Literal

from impasto_backends.host import Host
from impasto_system.errors import Refused
from impasto_system.store import Store

Workaround = Literal["no-hipblaslt", "no-miopen"]


def store(host: Host) -> Store:
    return Store(host.cache_folder() / "workarounds.json")


def remembered(host: Host) -> set[str]:
    try:
        return store(host).read(lambda stored: set(map(str, stored["workarounds"]))) or set()
    except (Refused, OSError):
        return set()  # At worst, one more run fails and saves the workaround again.


def remember(host: Host, workaround: Workaround) -> bool:
    """Turn a workaround on, and return whether it is new."""
    known = remembered(host)
    if workaround not in known:
        store(host).write({"workarounds": sorted({*known, workaround})})
    return workaround not in known
