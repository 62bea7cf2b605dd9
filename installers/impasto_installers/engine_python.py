"""Gets the Python for an engine's environment: downloaded, from a wheel folder, or installed."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from impasto_backends.base import InstallPlan
from impasto_installers import downloads, interpreters, packages, wheelhouse
from impasto_installers.interpreters import PythonVersion, parse_version, version_of
from impasto_installers.uv import FILL_AGAIN, Uv, UvFailed
from impasto_system.children import child_output, own_python
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import rename
from impasto_system.home import data_folder

_PROGRAM = "python.exe" if sys.platform == "win32" else "bin/python3"
_WHERE_IS_THE_LIBRARY = "import json, os; print(json.dumps(os.__file__))"
# Wheels for a Python newer than this may not exist yet.
_NEWEST_PYTHON = (3, 14)


def pythons_folder() -> Path:
    return data_folder() / "pythons"


def create_environment(uv: Uv, folder: Path, plan: InstallPlan) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    has_own = own_python() is not None
    if uv.mirrors.offline:
        uv.create_environment(folder, _without_network(uv, folder, plan))
    elif has_own and _own_will_do(uv, plan):
        uv.create_environment(folder, interpreters.base_python())
    else:
        try:
            # Vendors build for few Pythons, so uv fetches the plan's.
            uv.create_environment(folder, plan.python)
        except UvFailed:
            fitting = _installed(uv, folder, [parse_version(plan.python)])
            python = interpreters.base_python() if has_own else next(fitting, None)
            if python is None:
                raise
            uv.create_environment(folder, python)


def _own_will_do(uv: Uv, plan: InstallPlan) -> bool:
    own = sys.version_info[:2]
    return (
        own == parse_version(plan.python)
        or (plan.torch_kind == "cpu" and own <= _NEWEST_PYTHON)
        or packages.local_torch(plan, uv.mirrors, own) is not None
    )


def _without_network(uv: Uv, folder: Path, plan: InstallPlan) -> Path:
    [wheels] = uv.mirrors.wheel_folders
    served = wheelhouse.supported_pythons(wheels, plan)
    wanted = " or ".join(f"{major}.{minor}" for major, minor in served[:2])
    unpacked = [wheels / "python"] if (wheels / "python").is_dir() else []
    brought = [*unpacked, *sorted(wheels.glob(wheelhouse.PYTHON_ARCHIVES))]
    for source in brought:
        uv.reporter.progress("Copying Python")
        if python := _adopt(source, served):
            return python
    if python := next(_installed(uv, folder, served), None):
        return python
    own = f"{brought[0]} is not one that runs on its own here" if brought else "it holds none"
    raise Refused(
        f"The wheels in {wheels} need a 64-bit Python {wanted}: {own}, and none is installed.",
        "Install that Python from python.org, or give the folder its own.",
        FILL_AGAIN,
    )


def _adopt(source: Path, versions: Sequence[PythonVersion]) -> Path | None:
    """Copy a wheel folder's Python into the data folder, since the environment depends on it."""
    home = pythons_folder() / f"own-{_fingerprint(source)}"
    if version_of(home / _PROGRAM) in versions:
        return home / _PROGRAM
    home.parent.mkdir(parents=True, exist_ok=True)
    for leftover in home.parent.glob("unfinished-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        prefix="unfinished-", dir=home.parent, ignore_cleanup_errors=True
    ) as scratch:
        copy = Path(scratch, "python")
        if source.is_dir():
            # The default calls CopyFile2, which Wine 8 lacks.
            shutil.copytree(source, copy, symlinks=True, copy_function=shutil.copy)
        else:
            _unpack(source, Path(scratch))
        if not _stands_alone(copy / _PROGRAM, source.parent, versions):
            return None
        shutil.rmtree(home, ignore_errors=True)
        rename(copy, home)
    return home / _PROGRAM


def _unpack(archive: Path, folder: Path) -> None:
    try:
        downloads.unpack(archive, folder)
    except downloads.BadArchive as error:
        raise ImpastoError(f"{archive} cannot be unpacked: {error}.", "", FILL_AGAIN) from error


def _stands_alone(python: Path, wheels: Path, versions: Sequence[PythonVersion]) -> bool:
    """Return whether a copied Python runs without the wheel folder. A venv or a link may not."""
    if python.exists() and not os.access(python, os.X_OK):
        python.chmod(0o755)  # A USB stick's file system keeps no permissions.
    answer = child_output([python, "-I", "-c", _WHERE_IS_THE_LIBRARY])
    if answer is None or version_of(python) not in versions:
        return False
    library = Path(json.loads(answer.splitlines()[-1])).resolve()
    is_ours = library.is_relative_to(pythons_folder().resolve())
    return is_ours or not library.is_relative_to(wheels.resolve())


def _fingerprint(source: Path) -> str:
    files = sorted(source.rglob("*")) if source.is_dir() else [source]
    sizes = [(file.name, file.stat().st_size) for file in files if file.is_file()]
    return hashlib.sha256(ascii(sizes).encode()).hexdigest()[:8]


def _installed(uv: Uv, folder: Path, versions: Sequence[PythonVersion]) -> Iterator[Path]:
    if own_python() and sys.version_info[:2] in versions:
        yield interpreters.base_python()
    listed: list[dict[str, str]] = []
    with contextlib.suppress(UvFailed):
        arguments = ["python", "list", "--only-installed", "--output-format=json"]
        lines = uv.run("Looking for Python", arguments, folder)
        listed = next((json.loads(line) for line in lines if line.startswith("[")), [])
    # uv shortens a path that lies below its working folder.
    found = [folder / each["path"] for each in listed if each["implementation"] == "cpython"]
    found += sorted(pythons_folder().glob(f"own-*/{_PROGRAM}"))
    yield from (python for python in found if version_of(python) in versions)
