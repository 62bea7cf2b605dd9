"""A Wine prefix, with a Windows Python and wheels for it that are kept in the user's cache."""

import contextlib
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.installers.checkout import ROOT

TOOLS = ("wine", "wineserver", "x86_64-w64-mingw32-gcc", "micromamba")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "impasto-tests", "wine")
PYTHON, WHEELS = CACHE / "python", CACHE / "wheels"

# uv and pip call this function, which Wine 8 lacks.
_RANDOM_BYTES = """
unsigned char SystemFunction036(void *, unsigned);
__declspec(dllexport) int ProcessPrng(void *to, unsigned long long size) {
    return SystemFunction036(to, size);
}
"""
# Wine starts its desktop under the first program that needs one, and it inherits that one's pipes.
_HOLD_DESKTOP = (
    "import ctypes, sys; ctypes.windll.user32.GetDesktopWindow(); print(flush=True); input()"
)


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def build_dll(target, source, *libraries):
    target.parent.mkdir(parents=True, exist_ok=True)
    command = ["x86_64-w64-mingw32-gcc", "-shared", "-o", target, "-xc", "-", "-xnone", *libraries]
    subprocess.run(command, input=source, text=True, check=True)


@dataclass
class Wine:
    drive_c: Path
    variables: dict[str, str]

    def run(self, *command, cwd=None, status=0, timeout=300, **variables):
        result = subprocess.run(
            ["wine", *map(str, command)],
            env=self.variables | variables,
            cwd=cwd or self.drive_c,
            input="",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result


@contextlib.contextmanager
def running_wine(prefix):
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        _once(PYTHON, _fetch_python, "python=3.12", "pip")
        _once(WHEELS, _fetch_wheels, *_requirements())
    wine = Wine(prefix / "drive_c", _variables(prefix))
    quiet = {"env": wine.variables, "stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        subprocess.run(["wineboot", "--init"], stdout=subprocess.DEVNULL, timeout=600, **quiet)
        library = wine.drive_c / "windows/system32/bcryptprimitives.dll"
        if not library.exists():
            build_dll(library, _RANDOM_BYTES, "-ladvapi32")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = ["wine", PYTHON / "python.exe", "-c", _HOLD_DESKTOP]
        with subprocess.Popen(command, env=wine.variables, **pipes) as desktop:
            assert desktop.stdout.readline(), "Python does not start under Wine"
            wine.run("winecfg", "-v", "win10")
            yield wine
    finally:
        subprocess.run(["wineserver", "--kill"], **quiet)
        shutil.rmtree(prefix, ignore_errors=True)


def _variables(prefix):
    """A Windows machine with no network, whose pip takes wheels from a folder."""
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(prefix),
        "LC_ALL": "C.UTF-8",
        "WINEPREFIX": str(prefix),
        "WINEARCH": "win64",
        "WINEDEBUG": "-all",
        # No installers of Mono and Gecko, no debugger that waits, and no WMI, which aborts Python.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;winemenubuilder.exe,winedbg.exe,wbemprox=d",
        "WINEPATH": windows_path(PYTHON),
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": windows_path(WHEELS),
        "UV_PYTHON_DOWNLOADS": "never",
    }


def _once(folder, fetch, *wanted):
    stamp = folder / "impasto-stamp"
    if not stamp.exists() or stamp.read_text() != " ".join(wanted):
        shutil.rmtree(folder, ignore_errors=True)
        fetch(*wanted)
        stamp.write_text(" ".join(wanted))


def _fetch_python(*packages):
    options = ["--platform", "win-64", "--override-channels", "-c", "conda-forge"]
    command = ["micromamba", "create", "-y", "-q", "-p", PYTHON, *options, *packages]
    subprocess.run(command, env=os.environ | {"CONDA_OVERRIDE_WIN": "10"}, check=True)
    # pip lands in a Linux-style lib/, which would hide the real Lib/ from Wine.
    pip = next(PYTHON.glob("lib/python3*/site-packages/pip"))
    shutil.copytree(pip, PYTHON / "Lib/site-packages/pip")
    shutil.rmtree(PYTHON / "lib")


def _requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    building = [*project["build-system"]["requires"], "editables"]
    # pip judges markers for this system, whichever it downloads for.
    return [*project["project"]["dependencies"], *building, "colorama"]


def _fetch_wheels(*requirements):
    windows = ["--platform", "win_amd64", "--python-version", "3.12", "--only-binary=:all:"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", WHEELS]
    subprocess.run([*pip, *windows, *requirements], check=True)
