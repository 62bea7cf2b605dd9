"""Reads the lock: the one version of each library that set-up installs, on any backend and system.

torch is pinned by the hardware tables instead, and pins its own GPU libraries.
`python -m installers.renew_lock` writes the files.
"""

import importlib.metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from impasto_resources import RESOURCES

LIBRARIES = RESOURCES / "lock" / "libraries.txt"
# Pins an onnxruntime release for each CUDA version in the hardware tables, oldest first.
ONNXRUNTIME = RESOURCES / "lock" / "gpu-runtimes.txt"


def read_pins(file: Path) -> list[tuple[str, str]]:
    """List a lock file's (name, version) pairs, ignoring environment markers."""
    lines = (line.partition(";")[0].strip() for line in file.read_text("utf-8").splitlines())
    pins = (line.partition("==") for line in lines if line and not line.startswith("#"))
    return [(name, version) for name, _, version in pins]


def locked_onnxruntime(wanted: str) -> Requirement:
    """Return the locked version of an onnxruntime requirement, or the requirement if none fits."""
    requirement = Requirement(wanted)
    for name, version in reversed(read_pins(ONNXRUNTIME)):
        if name == canonicalize_name(requirement.name) and version in requirement.specifier:
            return Requirement(f"{name}=={version}")
    return requirement


def unmet_pins(site_packages: Path) -> list[str]:
    """List the pins whose library is installed in the environment at a different version."""
    installed = importlib.metadata.Distribution.discover
    return [
        f"{name}=={version}"
        for name, version in read_pins(LIBRARIES)
        if any(each.version != version for each in installed(name=name, path=[str(site_packages)]))
    ]


def lock_options(folder: Path) -> list[str]:
    """Copy the lock file into `folder`, and return `--constraints` options for a uv run there."""
    # A bare file name is used, because uv 0.9 splits this option's path at each space.
    (folder / "impasto-lock.txt").write_bytes(LIBRARIES.read_bytes())
    return ["--constraints", "impasto-lock.txt"]
