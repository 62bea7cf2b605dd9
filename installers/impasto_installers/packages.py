"""Installs an environment's packages: the requested torch build first, and then the rest."""

import importlib.metadata
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from impasto_backends.base import InstallPlan
from impasto_backends.host import THIS_SYSTEM, System
from impasto_installers import lock
from impasto_installers.environments import TorchBuild, read_torch_build
from impasto_installers.interpreters import PythonVersion, version_of
from impasto_installers.mirrors import Mirrors
from impasto_installers.project import running_project
from impasto_installers.uv import Unavailable, Uv, python_in, site_packages
from impasto_system.errors import ImpastoError

T = TypeVar("T")
_NO_CPU_BUILD = (
    "No CPU build of PyTorch is in reach, so the general one is tried. "
    "It works the same, but brings about 3 GB of NVIDIA libraries."
)


@dataclass(frozen=True)
class _Source:
    """A place that may have torch, and the version that it has there."""

    version: str
    # None is the user's usual indexes and wheel folders.
    index: str | None = None
    notice: str | None = None


def install_torch(uv: Uv, environment: Path, plans: Sequence[InstallPlan]) -> None:
    """Install the one build that `plans` share, with the kernels of each plan's card."""

    def install(source: Uv, torch: list[str]) -> None:
        source.install("Installing PyTorch", environment, *torch)

    python = version_of(python_in(environment)) or sys.version_info[:2]
    try_torch_sources(uv, plans, python, THIS_SYSTEM, install)


def install_around_torch(uv: Uv, environment: Path, requirements: Sequence[Requirement]) -> None:
    """Install the locked versions, with torch pinned so that no package can replace its build."""
    installed = site_packages(environment)
    torches = importlib.metadata.distributions(name="torch", path=[str(installed)])
    # A vendor's index has few versions of torch's dependencies, so they move to the lock only now.
    pins = [*(f"torch=={torch.version}" for torch in torches), *lock.unmet_pins(installed)]
    arguments = [*lock.lock_options(environment), *pins, *map(str, requirements)]
    uv.install("Installing the other packages", environment, *arguments)


def install_for_engine(uv: Uv, environment: Path, plan: InstallPlan) -> None:
    """Install the `train` extra, with the plan's GPU onnxruntime if it is available."""
    usual = running_project().requirements("train")
    if not plan.onnxruntime:
        install_around_torch(uv, environment, usual)
        return
    # Every build of onnxruntime unpacks into the same folder, so there may be only one.
    others = [wanted for wanted in usual if wanted.name != "onnxruntime"]
    try:
        install_around_torch(uv, environment, [*others, lock.locked_onnxruntime(plan.onnxruntime)])
    except Unavailable:
        install_around_torch(uv, environment, usual)
        uv.reporter.notice(f"{plan.onnxruntime} could not be had, so captioning will use the CPU.")


def check_torch(environment: Path, plan: InstallPlan) -> None:
    build = read_torch_build(site_packages(environment))
    asked_for = TorchBuild(plan.torch_version, plan.torch_kind)
    if build == asked_for or (build and plan.torch_kind == "cpu"):
        return
    found = f"{build.version}, a {build.kind} build," if build else "none"
    raise ImpastoError(
        f"PyTorch {plan.torch_version} was asked for, but {found} was installed.",
        "Check that no mirror, constraint or override in your uv or pip settings replaces torch.",
    )


def try_torch_sources(
    uv: Uv,
    plans: Sequence[InstallPlan],
    python: PythonVersion,
    system: System,
    use: Callable[[Uv, list[str]], T],
) -> T:
    """Call `use` with a uv and the requirements for each source of torch, until it succeeds."""
    extras = sorted({extra for plan in plans for extra in Requirement(plan.requirement).extras})
    package = f"torch[{','.join(extras)}]" if extras else "torch"
    failures = []
    for source in _torch_sources(plans[0], uv.mirrors, python, system):
        if source.notice:
            uv.reporter.notice(source.notice)
        mirrors = uv.mirrors.preferring(source.index) if source.index else uv.mirrors
        try:
            return use(replace(uv, mirrors=mirrors), [f"{package}=={source.version}"])
        except Unavailable as failure:
            failures.append(failure)
    # The first failure is the informative one; the others only say that a mirror lacks the build.
    raise failures[0]


def installs_locally(plan: InstallPlan, mirrors: Mirrors, python: PythonVersion) -> bool:
    """Tell whether `install_torch` would find what it asks for in the user's wheel folders."""
    asked = {Version(each.version) for each in _torch_sources(plan, mirrors, python, THIS_SYSTEM)}
    return not asked.isdisjoint(_local_builds(mirrors, python))


def local_torch(plan: InstallPlan, mirrors: Mirrors, python: PythonVersion) -> Version | None:
    """Find a torch that suits the plan in the user's wheel folders."""
    builds, pinned = list(_local_builds(mirrors, python)), Version(plan.torch_version)
    if plan.torch_kind == "cpu":
        # A GPU's build is pinned, but any supported CPU build is as good as another.
        torch = next(
            need for need in running_project().requirements("train") if need.name == "torch"
        )
        for_cpu = [build for build in builds if (build.local or _pypi_build(THIS_SYSTEM)) == "cpu"]
        if supported := [build for build in for_cpu if build in torch.specifier]:
            return max(supported, key=lambda build: (build.public == pinned.public, build))
    return pinned if pinned in builds else None


def _local_builds(mirrors: Mirrors, python: PythonVersion) -> Iterator[Version]:
    """Yield the torch builds in the user's wheel folders that this Python can use here."""
    supported = {*tags.cpython_tags(python), *tags.compatible_tags(python)}
    for file in (file for folder in mirrors.wheel_folders for file in folder.glob("torch-*.whl")):
        try:
            _, version, _, wheel_tags = parse_wheel_filename(file.name)
        except InvalidWheelFilename:
            continue
        if wheel_tags & supported:
            yield version


def _torch_sources(
    plan: InstallPlan, mirrors: Mirrors, python: PythonVersion, system: System
) -> Iterator[_Source]:
    """Yield each place that may have the plan's torch, best first."""
    if system == THIS_SYSTEM and (local := local_torch(plan, mirrors, python)):
        yield _Source(str(local))
    if plan.index is None:
        yield _Source(plan.torch_version)
        return
    if not mirrors.no_index:
        yield _Source(plan.torch_version, plan.index)
    pinned = Version(plan.torch_version)
    build = pinned.local or plan.torch_kind
    yield _Source(f"{pinned.public}+{build}")
    if build == _pypi_build(system):
        yield _Source(pinned.public)
    elif build == "cpu":
        yield _Source(pinned.public, notice=_NO_CPU_BUILD)


def _pypi_build(system: System) -> str:
    """Name the build that PyPI and its mirrors have under the plain version number."""
    return "cu130" if system == "linux" else "cpu"
