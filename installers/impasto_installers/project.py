"""Installs the running copy of Impasto into an engine's environment.

The wheel that Impasto was installed from is gone, so it cannot be installed again. Instead, uv
installs the requirements, and this module copies the installed files. For a checkout those are
only the metadata and a pointer to the sources. A bundle copies them from the wheel that it holds.
"""

import hashlib
import importlib.metadata
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from impasto_installers.interpreters import ascii_path_file
from impasto_installers.lock import unmet_pins
from impasto_system.bundle import bundle_folder
from impasto_system.errors import ImpastoError
from impasto_system.files import write_atomically

_EXTRA = re.compile(r"""\s*(?:;|\band)\s*extra == ['"](.+)['"]$""")


@dataclass(frozen=True)
class Project:
    distribution: importlib.metadata.Distribution

    def requirements(self, *extras: str) -> list[Requirement]:
        """List the requirements of the base install and of `extras` that apply to this system."""
        lines = [
            _EXTRA.sub("", line)
            for line in self.distribution.requires or []
            if not (extra := _EXTRA.search(line)) or extra[1] in extras
        ]
        found = map(Requirement, sorted(lines))
        return [wanted for wanted in found if not wanted.marker or wanted.marker.evaluate()]

    def lacking_in(self, site_packages: Path) -> list[str]:
        """List what an engine needs and this environment lacks, or has in another version."""
        return self.unmet_requirements(site_packages) + unmet_pins(site_packages)

    def unmet_requirements(self, site_packages: Path) -> list[str]:
        """List the requirements that an environment fails, by version range and not by the lock."""
        installed = importlib.metadata.Distribution.discover
        return [
            str(wanted)
            for wanted in self.requirements("train")
            if not any(
                wanted.specifier.contains(found.version, prereleases=True)
                for name in names_of(wanted)
                for found in installed(name=name, path=[str(site_packages)])
            )
        ]

    def link_into(self, site_packages: Path) -> None:
        """Make an environment run this Impasto. An engine that is running keeps the copy it has."""
        rows = (self.distribution.read_text("RECORD") or "").splitlines()
        # Only the rows for code and requirements are hashed; the rest differ with every install.
        record = "\n".join(sorted(row for row in rows if _is_needed_to_run(row.split(",")[0])))
        name = hashlib.sha256(record.encode()).hexdigest()[:8]
        copy, pointer = site_packages / f"impasto.{name}", site_packages / "impasto.pth"
        line = f"import site; site.addsitedir({str(copy)!a})\n".encode()
        if pointer.exists() and pointer.read_bytes() == line and copy.is_dir():
            return
        for file in self.distribution.files or []:
            if _is_needed_to_run(file.as_posix()):
                content = record.encode() if file.name == "RECORD" else file.read_binary()
                if file.suffix == ".pth":
                    content = ascii_path_file(content)
                write_atomically(copy / file, content)
        write_atomically(pointer, line)


def names_of(wanted: Requirement) -> tuple[str, ...]:
    """List the packages that meet a requirement: onnxruntime has a name for each build."""
    return (wanted.name, "onnxruntime-gpu") if wanted.name == "onnxruntime" else (wanted.name,)


def running_project() -> Project:
    bundle = bundle_folder()
    places = sorted(map(str, bundle.glob("wheel/impasto-*.whl"))) if bundle else sys.path
    for distribution in importlib.metadata.distributions(name="impasto", path=places):
        if distribution.read_text("RECORD"):
            return Project(distribution)
    if bundle:
        cause = f"The engine's files are missing from {bundle / 'wheel'}."
        raise ImpastoError(cause, "Install Impasto again.")
    raise ImpastoError(
        "Impasto is running from files that were not installed.",
        "Start it with start.sh or start.bat, or install it with pip.",
    )


def _is_needed_to_run(path: str) -> bool:
    if ".dist-info/" in path:
        return path.endswith(("/METADATA", "/RECORD", "/entry_points.txt"))
    return not path.startswith("..") and not path.endswith(".pyc")
