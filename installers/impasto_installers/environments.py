"""The engine environments on disk: one for each backend, side by side.

    environments/cuda.json      names the folder that is in use
    environments/cuda-3f9a1c/   a virtual environment
    environments/default.json   the backend that the user last chose

A new environment is built under a new name, and counts only once `cuda.json` names it. That one
atomic write is the whole switch, so a set-up may die at any moment, and running engines stay put.
"""

import re
import shutil
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from impasto_backends.base import TorchKind
from impasto_backends.registry import Choice, get_backend
from impasto_installers.uv import python_in, site_packages
from impasto_system.files import remove_partial_files
from impasto_system.home import data_folder
from impasto_system.store import DamagedStore, Store


@dataclass(frozen=True)
class TorchBuild:
    version: str
    kind: TorchKind

    def drives(self, kind: TorchKind) -> bool:
        return kind in (self.kind, "cpu")  # Every build runs on the CPU.


def read_torch_build(site_packages: Path) -> TorchBuild | None:
    """Read torch's version and build from its files, since importing it takes seconds."""
    try:
        text = (site_packages / "torch" / "version.py").read_text("utf-8", "replace")
    except OSError:
        return None
    values = dict(re.findall(r"""^(\w+)[^=\n]*= *['"](.+)['"]""", text, re.MULTILINE))
    if not (version := values.get("__version__")):
        return None
    if "hip" in values:
        return TorchBuild(version, "rocm")
    if "xpu" in values or version.endswith("+xpu"):
        return TorchBuild(version, "xpu")
    return TorchBuild(version, "cuda" if "cuda" in values else "cpu")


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
        return site_packages(self.folder)

    @property
    def torch_version(self) -> str | None:
        build = read_torch_build(self.site_packages)
        return build.version if build else None

    def is_whole(self) -> bool:
        """Return whether the backend's torch is present, and the base Python still exists."""
        try:
            lines = (self.folder / "pyvenv.cfg").read_text("utf-8", "replace").splitlines()
        except OSError:
            return False
        homes = [Path(line.partition("=")[2].strip()) for line in lines if line.startswith("home")]
        build = read_torch_build(self.site_packages)
        has_torch = build is not None and build.drives(get_backend(self.backend).torch_kind)
        return has_torch and self.python.exists() and all(home.is_dir() for home in homes)

    def switch_in(self) -> None:
        build = {"architectures": self.architectures, "index": self.index}
        _record(self.backend).write({"folder": self.folder.name, **build})


@dataclass(frozen=True)
class Default:
    """The backend that the user last chose."""

    backend: str
    # The GPUs present at that choice. The default lapses once another GPU becomes usable.
    gpus_seen: tuple[str, ...]

    def save(self) -> None:
        _record("default").write(asdict(self))


def environments_folder() -> Path:
    return data_folder() / "environments"


def lock_file() -> Path:
    """Return the file that is locked for as long as a set-up runs."""
    return environments_folder() / "lock"


def log_file() -> Path:
    return environments_folder() / "setup.log"


def new_folder(backend: str) -> Path:
    # Short, for the sake of Windows' limit on the length of a path.
    return environments_folder() / f"{backend}-{uuid.uuid4().hex[:6]}"


def current_environment(backend: str) -> Environment | None:
    match _read(backend):
        case {"folder": str(name), "architectures": list(architectures), "index": index}:
            return Environment(backend, environments_folder() / name, tuple(architectures), index)
    return None


def environment_for(choice: Choice) -> Environment | None:
    """Return the backend's environment, unless it is damaged or was built for another card."""
    environment = current_environment(choice.backend)
    if environment is None or not environment.is_whole():
        return None
    return environment if not choice.card or choice.card.arch in environment.architectures else None


def read_default() -> Default | None:
    match _read("default"):
        case {"backend": str(backend), "gpus_seen": list(gpus_seen)}:
            return Default(backend, tuple(gpus_seen))
    return None


def remove_leftovers(backend: str) -> None:
    """Delete replaced and half-built environments. Only while holding the set-up lock."""
    current = current_environment(backend)
    remove_partial_files(environments_folder())
    if current is None and _record(backend).path.exists():
        return  # The record is unreadable just now, and could name any of the folders.
    for folder in environments_folder().glob(f"{backend}-{'[0-9a-f]' * 6}"):
        if not (current and folder == current.folder) and not _in_use(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _in_use(folder: Path) -> bool:
    commands = (process.info["cmdline"] for process in psutil.process_iter(["cmdline"]))
    return any(command and folder.name in Path(command[0]).parts for command in commands)


def _record(name: str) -> Store:
    return Store(environments_folder() / f"{name}.json")


def _read(name: str) -> dict[str, Any] | None:
    try:
        return _record(name).read(dict)
    except (DamagedStore, OSError):
        return None  # A damaged record counts as missing, so that set-up can replace it.
