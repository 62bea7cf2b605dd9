"""Tells which work, besides runs, has files of the models or of the cache open."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Literal

from filelock import FileLock, Timeout

from impasto_system.errors import Refused
from impasto_system.files import explaining_paths
from impasto_system.home import data_folder

User = Literal["bench", "captioning", "likeness"]
# Each kind of work, with its name in a refusal and how to end it.
_USERS: dict[User, tuple[str, str]] = {
    "bench": ("The test bench", "Press Unload the model on the Test page, or wait until it ends."),
    "captioning": ("A job that makes captions or masks", "Wait until it has ended, or cancel it."),
    "likeness": ("The search for pictures that do not belong", "Wait until it has ended."),
}


@contextlib.contextmanager
def using_folders(user: User) -> Iterator[None]:
    """Keep the models and the cache from being moved or cleared. A crash ends that too."""
    file = data_folder() / "in-use" / f"{user}.{uuid.uuid4().hex}"
    with explaining_paths():
        held = FileLock(file).acquire()
    try:
        with held:
            yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()


def require_no_user(folder: str) -> None:
    """Refuse to change `folder`, such as "the cache", while any process is `using_folders`."""
    for user, (title, advice) in _USERS.items():
        for file in data_folder().glob(f"in-use/{user}.*"):
            try:
                with FileLock(file, timeout=0.05):
                    pass
            except Timeout:
                raise Refused(f"{title} is using {folder}.", advice) from None
            # Its process was killed.
            with contextlib.suppress(OSError):
                file.unlink()
