"""A Wine prefix that is enough like Windows 10 to build and to test in."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .toolchain import PYTHON, fetch_python

TOOLS = ("wine", "wineserver", "x86_64-w64-mingw32-gcc", "micromamba")

# uv and pip call this function, which Wine 8 lacks.
_RANDOM_BYTES = """
unsigned char SystemFunction036(void *, unsigned);
__declspec(dllexport) int ProcessPrng(void *to, unsigned long long size) {
    return SystemFunction036(to, size);
}
"""
# Wine's desktop process inherits the pipes of the first program to need it, so this one goes first.
_HOLD_DESKTOP = (
    "import ctypes, sys; ctypes.windll.user32.GetDesktopWindow(); print(flush=True); input()"
)


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def build_dll(target: Path, source: str, *libraries: str | Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    compiler = ["x86_64-w64-mingw32-gcc", "-shared", "-o", str(target), "-xc", "-", "-xnone"]
    subprocess.run([*compiler, *libraries], input=source, text=True, check=True)


@contextlib.contextmanager
def new_prefix(prefix: Path, display: str = "", user: str = "user") -> Iterator[dict[str, str]]:
    """Create a prefix and yield its variables for `wine`. On exit, stop Wine and delete it."""
    fetch_python()
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(prefix),
        "USER": user,
        "DISPLAY": display,
        "LC_ALL": "C.UTF-8",
        "WINEPREFIX": str(prefix),
        "WINEARCH": "win64",
        "WINEDEBUG": "-all",
        # PyTorch's OpenMP asks about the processors in a way that Wine 8 cannot answer.
        "KMP_AFFINITY": "disabled",
        # Wine 8 reports a symbolic link as made, and makes none. Windows refuses most users one.
        "HF_HUB_DISABLE_SYMLINKS": "1",
        # No installers of Mono and Gecko, no debugger that waits, and no WMI, which aborts Python.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;winemenubuilder.exe,winedbg.exe,wbemprox=d",
    }

    def quietly(*command: str) -> None:
        nowhere = subprocess.DEVNULL
        subprocess.run(
            command, env=variables, stdin=nowhere, stdout=nowhere, stderr=nowhere, timeout=600
        )

    prefix.mkdir(parents=True, exist_ok=True)
    try:
        quietly("wineboot", "--init")
        system = prefix / "drive_c/windows/system32"
        if not (system / "bcryptprimitives.dll").exists():
            build_dll(system / "bcryptprimitives.dll", _RANDOM_BYTES, "-ladvapi32")
        # Microsoft's C runtime, as Windows has it. Wine's lacks functions that numpy calls.
        (system / "ucrtbase.dll").unlink()
        shutil.copy(PYTHON / "ucrtbase.dll", system)
        variables["WINEDLLOVERRIDES"] += ";ucrtbase=n"
        command = ["wine", str(PYTHON / "python.exe"), "-c", _HOLD_DESKTOP]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, stderr=pipe) as held:
            if not (held.stdout and held.stdout.readline()):
                raise RuntimeError("Python does not start under Wine.")
            quietly("wine", "winecfg", "-v", "win10")
            yield variables
    finally:
        quietly("wineserver", "--kill")
        shutil.rmtree(prefix, ignore_errors=True)
