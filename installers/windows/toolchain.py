"""Fetches a Windows Python and wheels for it, on any system, into the user's cache."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from impasto_installers.lock import LIBRARIES
from impasto_installers.mirrors import read_mirrors

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "impasto-tests", "wine")
PYTHON = CACHE / "python"

_VERSION = "3.12"
FOR_WINDOWS = ("--python-platform", "windows", "--python-version", _VERSION, "--only-binary=:all:")
LOCKED = ("--constraints", LIBRARIES)


def uv(*arguments: str | Path, stdin: str = "") -> str:
    command = [find_uv_bin(), "--quiet", *arguments]
    variables = os.environ | read_mirrors().variables
    return subprocess.check_output(command, input=stdin, env=variables, text=True)


def fetch_python() -> Path:
    return _once(PYTHON, _create_python, f"python={_VERSION}", "pip")


def fetch_conda_packages(name: str, *packages: str) -> Path:
    """Return a folder with these packages alone, without what they depend on."""
    return _once(CACHE / name, _create_from_conda_forge, "--no-deps", *packages)


def fetch_wheels(name: str, *requirements: str) -> Path:
    """Return a folder with the locked wheels of `requirements` and of all that they depend on."""
    return _once(CACHE / name, _download_wheels, *requirements, version=LIBRARIES.read_text())


def _once(folder: Path, fetch: Callable[..., None], *wanted: str, version: str = "") -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    stamp, content = folder / "impasto-stamp", " ".join(wanted) + version
    with FileLock(CACHE / "lock"):
        if not stamp.exists() or stamp.read_text() != content:
            shutil.rmtree(folder, ignore_errors=True)
            fetch(folder, *wanted)
            stamp.write_text(content)
    return folder


def _create_from_conda_forge(folder: Path, *arguments: str) -> None:
    options = ["--platform", "win-64", "--override-channels", "-c", "conda-forge"]
    command = ["micromamba", "create", "-y", "-q", "-p", str(folder), *options, *arguments]
    subprocess.run(command, env=os.environ | {"CONDA_OVERRIDE_WIN": "10"}, check=True)


def _create_python(folder: Path, *packages: str) -> None:
    _create_from_conda_forge(folder, *packages)
    # micromamba writes the folder's path into this binary, which a path of over 40 letters breaks.
    [record] = folder.glob("conda-meta/python-3*.json")
    package = Path(json.loads(record.read_bytes())["extracted_package_dir"])
    shutil.copyfile(package / "DLLs/_tkinter.pyd", folder / "DLLs/_tkinter.pyd")
    if sys.platform != "win32":
        # pip lands in a Linux-style lib/, which would hide the real Lib/ from Wine.
        pip = next(folder.glob("lib/python3*/site-packages/pip"))
        shutil.copytree(pip, folder / "Lib/site-packages/pip")
        shutil.rmtree(folder / "lib")


def _download_wheels(folder: Path, *requirements: str) -> None:
    # uv cannot save wheels, and pip evaluates markers for the host: so uv resolves and pip fetches.
    options = (*FOR_WINDOWS, *LOCKED, "--no-header", "--no-annotate")
    pins = uv("pip", "compile", *options, "-", stdin="\n".join(requirements)).split()
    windows = ["--platform", "win_amd64", "--python-version", _VERSION, "--no-deps"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder)]
    subprocess.run([*pip, *windows, *pins], check=True)
