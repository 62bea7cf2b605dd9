"""The engine environments on disk: one for each backend, side by side.

    environments/cuda.json      names the folder that is in use
    environments/cuda-3f9a1c/   a virtual environment
    environments/default.json   the backend that the user last chose

A new environment is built under a new name, and counts only once `cuda.json` names it. That one
atomic write is the whole switch, so a set-up may die at any moment, and running engines stay put.
"""

import json
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from impasto_installers.uv import python_in, site_packages
from impasto_system.errors import require_known_format
from impasto_system.files import remove_partial_files, write_atomically
from impasto_system.home import data_folder

_FORMAT = 1


@dataclass(frozen=True)
class Environment:
    backend: str
    folder: Path
    # The GPU architectures that its torch was chosen for. A new card may need another build.
    architectures: tuple[str | None, ...]
    # Where its torch is published, so that an update keeps to the same variant.
    index: str | None

    @property
    def python(self) -> Path:
        return python_in(self.folder)

    @property
    def site_packages(self) -> Path:
        return site_packages(self.folder) or self.folder

    def switch_in(self) -> None:
        build = {"architectures": self.architectures, "index": self.index}
        _write(self.backend, {"folder": self.folder.name, **build})


@dataclass(frozen=True)
class Default:
    backend: str
    # Who chose the CPU with no GPU in the machine has not declined one that comes later.
    gpus_seen: tuple[str, ...]

    def save(self) -> None:
        _write("default", {"backend": self.backend, "gpus_seen": self.gpus_seen})


def environments_folder() -> Path:
    return data_folder() / "environments"


def lock_file() -> Path:
    """Locked for as long as a set-up runs."""
    return environments_folder() / "lock"


def new_folder(backend: str) -> Path:
    # Short, for the sake of Windows' limit on the length of a path.
    return environments_folder() / f"{backend}-{uuid.uuid4().hex[:6]}"


def current_environment(backend: str) -> Environment | None:
    match _read(backend):
        case {"folder": str(name), "architectures": list(architectures), "index": index}:
            return Environment(backend, environments_folder() / name, tuple(architectures), index)
    return None


def read_default() -> Default | None:
    match _read("default"):
        case {"backend": str(backend), "gpus_seen": list(gpus_seen)}:
            return Default(backend, tuple(gpus_seen))
    return None


def remove_leftovers(backend: str) -> None:
    """Delete replaced and half-built environments. Only while holding the set-up lock."""
    current = current_environment(backend)
    remove_partial_files(environments_folder())
    if current is None and _record(backend).exists():
        return  # It cannot be read just now, and may name any of them.
    for folder in environments_folder().glob(f"{backend}-{'[0-9a-f]' * 6}"):
        if not (current and folder == current.folder) and not _in_use(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _in_use(folder: Path) -> bool:
    import psutil

    commands = (process.info["cmdline"] for process in psutil.process_iter(["cmdline"]))
    return any(command and folder.name in Path(command[0]).parts for command in commands)


def _record(name: str) -> Path:
    return environments_folder() / f"{name}.json"


def _write(name: str, content: dict[str, Any]) -> None:
    text = json.dumps({"format": _FORMAT, **content}, indent=1)
    write_atomically(_record(name), text)


def _read(name: str) -> dict[str, Any]:
    """A damaged record counts as none, so that set-up can mend it."""
    file = _record(name)
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(content, dict) or "format" not in content:
        return {}
    require_known_format(content["format"], _FORMAT, file)
    return content
