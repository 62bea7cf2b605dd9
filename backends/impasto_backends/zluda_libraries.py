"""Makes a CUDA build of torch use ZLUDA, without changing any of torch's files.

Windows hands out a library that is already loaded when asked for one of the same name. So ZLUDA's
libraries get NVIDIA's names and are loaded first. Needs the standard library alone.
"""

import shutil
from pathlib import Path

from impasto_backends.diagnosis import OutOfMemory, diagnose
from impasto_backends.hip_sdk import HipSdk
from impasto_backends.host import Host
from impasto_backends.prerequisites import RUNTIME_PAGE, WindowsProblem
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import replacing

DRIVER_LIBRARIES = ("nvcuda.dll", "nvml.dll")
SDK_LIBRARIES = ("rocblas.dll", "rocsolver.dll", "rocsparse.dll", "hipfft.dll")
CUDA_NAMES = {
    "cublas.dll": "cublas64_11.dll",
    "cusparse.dll": "cusparse64_11.dll",
    "cufft.dll": "cufft64_10.dll",
    "cufftw.dll": "cufftw64_10.dll",
    "nvrtc.dll": "nvrtc64_112_0.dll",
}
_INSTALLED_AS = {name: name for name in DRIVER_LIBRARIES} | CUDA_NAMES
_REPAIR = "Run `impasto setup --backend zluda`."


def install(source: Path, destination: Path) -> None:
    """Copy what is needed out of an unpacked release, which is left as it is."""
    if (source / "zluda").is_dir() and not (source / DRIVER_LIBRARIES[0]).exists():
        source /= "zluda"
    if missing := [name for name in _INSTALLED_AS if not (source / name).is_file()]:
        raise Refused(
            f"{source} is not a ZLUDA release: it lacks {', '.join(missing)}.",
            "Choose the folder that holds nvcuda.dll. If the files were there, an antivirus "
            "program may have removed them.",
        )
    for name, installed_name in _INSTALLED_AS.items():
        with replacing(destination / installed_name) as copy, (source / name).open("rb") as file:
            shutil.copyfileobj(file, copy)


def is_installed(host: Host, folder: Path) -> bool:
    return all(host.exists(folder / name) for name in _INSTALLED_AS.values())


def load_order(folder: Path, sdk: HipSdk) -> list[Path]:
    return [
        *(folder / name for name in DRIVER_LIBRARIES),
        *([sdk.hiprtc] if sdk.hiprtc else []),
        *(sdk.bin / name for name in SDK_LIBRARIES),
        *(folder / name for name in CUDA_NAMES.values()),
    ]


def find_runtime(host: Host, sdk: HipSdk) -> Path | None:
    """The HIP runtime that `preload` gets: Windows searches an added folder before its own."""
    places = (folder / sdk.runtime_name for folder in (sdk.bin, host.system_folder()))
    return next(filter(host.exists, places), None)


def preload(host: Host, folder: Path, sdk: HipSdk) -> None:
    if not is_installed(host, folder):
        raise ImpastoError(f"ZLUDA for HIP SDK {sdk.version} is not in {folder}.", _REPAIR)
    host.add_library_folder(sdk.bin)
    for library in load_order(folder, sdk):
        if not host.exists(library):
            raise ImpastoError(
                f"HIP SDK {sdk.version} lacks {library}.",
                "Install the HIP SDK again, with its libraries.",
            )
        try:
            host.load_library(library)
        except OSError as error:
            if isinstance(known := diagnose(str(error)), WindowsProblem | OutOfMemory):
                raise known from error
            raise ImpastoError(
                f"Windows could not load {library}, or a library that it needs: {error}",
                f"Install a current AMD Adrenalin driver, which brings {sdk.runtime_name}, and "
                f"Microsoft's Visual C++ runtime from {RUNTIME_PAGE}",
            ) from error
