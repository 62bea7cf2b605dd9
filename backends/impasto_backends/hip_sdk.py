"""Finds AMD's HIP SDK, which ZLUDA runs on. Needs the standard library alone."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from impasto_backends.host import Host
from impasto_system.actions import action
from impasto_system.errors import ImpastoError

SUPPORTED_MAJORS = (5, 6)
# hiprtc0602.dll is 6.2, hiprtc07013.dll is 7.13, and hiprtc-builtins0602.dll is something else.
_HIPRTC = re.compile(r"hiprtc(\d{2})(\d{2,3})\.dll", re.IGNORECASE)
_DOWNLOAD_PAGE = "https://www.amd.com/en/developer/resources/rocm-hub/hip-sdk.html"

Version = tuple[int, int]


@dataclass(frozen=True)
class HipSdk:
    folder: Path
    release: Version
    hiprtc: Path | None

    @property
    def version(self) -> str:
        return f"{self.release[0]}.{self.release[1]}"

    @property
    def bin(self) -> Path:
        return self.folder / "bin"

    @property
    def runtime_name(self) -> str:
        return "amdhip64.dll" if self.release[0] == 5 else f"amdhip64_{self.release[0]}.dll"


def find_hip_sdk(host: Host, chosen: str | None = None, needed: str | None = None) -> HipSdk:
    """Return the SDK in `chosen`, or the first usable one, of the version `needed` if given."""
    candidates = [_folder(chosen)] if chosen else list(dict.fromkeys(_candidates(host)))
    found = [sdk for folder in candidates if (sdk := _read_sdk(host, folder))]
    usable = [sdk for sdk in found if sdk.release[0] in SUPPORTED_MAJORS]
    for sdk in usable:
        if needed in (None, sdk.version):
            return sdk
    install = f"Install HIP SDK {needed or '6.4'} from {_DOWNLOAD_PAGE}"
    if usable:
        raise ImpastoError(
            f"This card needs HIP SDK {needed}, and {usable[0].folder} holds {usable[0].version}.",
            f"{install}; several versions can be installed side by side.",
        )
    if found:
        raise ImpastoError(
            f"ZLUDA does not work with HIP SDK {found[0].version}, which is in {found[0].folder}.",
            f"{install}.",
            action("use native ROCm instead", "setup", "--backend", "rocm"),
        )
    if stub := next((folder for folder in candidates if host.exists(folder)), None):
        raise ImpastoError(
            f"{stub} is not a whole HIP SDK: rocblas.dll or hiprtc is missing from its bin folder. "
            "Uninstalling an SDK leaves such a folder behind.",
            f"{install}, with its libraries.",
        )
    raise ImpastoError(
        f"ZLUDA needs AMD's HIP SDK, and none was found{f' in {chosen}' if chosen else ''}.",
        f"{install}.",
        action("name the folder of one that you have", "setup", "--hip-sdk", "FOLDER"),
    )


def has_kernels_for(host: Host, sdk: HipSdk, arch: str) -> bool:
    """Tell whether the SDK's rocBLAS has code for the card, from AMD or the community."""
    files = host.list_folder(sdk.bin / "rocblas" / "library")
    return any(arch in re.findall(r"gfx[0-9a-f]+", file.name) for file in files)


def _folder(value: str) -> Path:
    folder = Path(value.strip().strip('"').rstrip("\\/"))
    return folder.parent if folder.name.lower() == "bin" else folder


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _candidates(host: Host) -> Iterator[Path]:
    versioned = [name for name in host.environ if re.fullmatch(r"HIP_PATH_\d+", name)]
    for name in ["HIP_PATH", *sorted(versioned, key=_numbers, reverse=True)]:
        if value := host.variable(name):
            yield _folder(value)
    if program_files := host.variable("ProgramFiles"):
        installed = host.list_folder(Path(program_files, "AMD", "ROCm"))
        yield from sorted(installed, key=lambda folder: _numbers(folder.name), reverse=True)
    for entry in (host.variable("PATH") or "").split(os.pathsep):
        if entry and host.exists(_folder(entry) / "bin" / "rocblas.dll"):
            yield _folder(entry)


def _read_sdk(host: Host, folder: Path) -> HipSdk | None:
    files = host.list_folder(folder / "bin")
    if "rocblas.dll" not in (file.name.lower() for file in files):
        return None
    compilers = [
        ((int(found[1]), int(found[2])), file)
        for file in files
        if (found := _HIPRTC.fullmatch(file.name))
    ]
    if compilers:
        return HipSdk(folder, *max(compilers))
    # ZLUDA can do without hiprtc, so the folder's name may tell the version instead.
    if named := re.fullmatch(r"(\d+)\.(\d+)", folder.name):
        return HipSdk(folder, (int(named[1]), int(named[2])), None)
    return None
