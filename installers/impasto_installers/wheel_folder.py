"""What a folder for `setup --wheels` must hold. `stocking` fills one.

*.whl                                 torch, and all that the engine needs
python/  or  cpython-*.tar.gz         the engine's Python; optional
ZLUDA-*.zip                           for that backend
"""

from pathlib import Path

from packaging.requirements import Requirement

from impasto_backends.base import InstallPlan
from impasto_backends.host import Host
from impasto_installers import packages
from impasto_installers.interpreters import PythonVersion
from impasto_installers.mirrors import Mirrors
from impasto_installers.project import running_project
from impasto_installers.uv import FILL_AGAIN
from impasto_system.errors import ImpastoError, Refused

# As python-build-standalone names them. uv puts part of a hash in front.
PYTHON_ARCHIVES = "*cpython-*.tar.gz"
_PYTHONS = [(3, minor) for minor in range(11, 20)]


def checked(folder: Path) -> Path:
    folder = folder.expanduser().absolute()
    if not folder.is_dir():
        raise Refused(f"{folder} is not a folder.", "Check the path, and that its drive is there.")
    if not any(folder.glob("*.whl")):
        raise Refused(f"{folder} holds no wheels (.whl files).", FILL_AGAIN)
    return folder


def pythons_served(folder: Path, plan: InstallPlan) -> list[PythonVersion]:
    """The versions of Python for which the folder has this plan's torch."""
    project, mirrors = running_project(), Mirrors.only(folder)
    return [python for python in _PYTHONS if packages.is_at_hand(plan, project, mirrors, python)]


def problems(folder: Path, plan: InstallPlan) -> tuple[ImpastoError, ...]:
    if pythons_served(folder, plan):
        return ()
    found = ", ".join(sorted(file.name for file in folder.glob("torch-*.whl")))
    cause = f"{folder} has no PyTorch {plan.torch_version} for this system"
    return (
        ImpastoError(
            f"{cause}, only {found}." if found else f"{cause}.",
            f"On a connected machine, run `{_filling_command(plan)}`.",
        ),
    )


def _filling_command(plan: InstallPlan) -> str:
    words = [f"impasto setup --download FOLDER --system {Host().system} --backend {plan.backend}"]
    words += [f"--arch {e.removeprefix('device-')}" for e in Requirement(plan.requirement).extras]
    return " ".join([*words, f"--torch {plan.torch_version}"])
