"""Lets one window or command at a time change a project, or the window's own settings."""

import hashlib
import os
from pathlib import Path

from filelock import FileLock, Timeout

from impasto.projects.project import Project
from impasto_system.errors import Refused
from impasto_system.home import data_folder


class Claim:
    """The right to write a file. The OS frees it however its process ends."""

    def __init__(self, file: Path) -> None:
        # The lock is not beside the file, since Windows could not rename that folder then.
        name = hashlib.sha256(os.fsencode(os.path.normcase(file))).hexdigest()[:32]
        self._lock = FileLock(data_folder() / "locks" / f"{name}.lock", thread_local=False)

    def take(self) -> bool:
        """Return False if another has it."""
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        except OSError:  # As on a full drive, which must not keep the user out.
            pass
        return True

    def release(self) -> None:
        self._lock.release()


def claim_project(project: Project) -> Claim:
    if not (claim := Claim(project.file)).take():
        cause = f"The project {project.name} is open in another window."
        raise Refused(cause, "Change it there, or close it there first.")
    return claim
