"""Fills an environment: torch first, in the build that was asked for, then all else around it."""

import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from impasto_backends.base import InstallPlan
from impasto_backends.host import Host, System
from impasto_installers import lock
from impasto_installers.interpreters import PythonVersion, version_of
from impasto_installers.mirrors import Mirrors
from impasto_installers.project import Project
from impasto_installers.torch_build import TorchBuild, read_torch_build
from impasto_installers.uv import Uv, UvFailed, python_in, site_packages
from impasto_system.errors import ImpastoError

T = TypeVar("T")


@dataclass(frozen=True)
class PackageSource:
    version: str
    # None is the user's usual indexes and wheel folders.
    index: str | None = None
    notice: str | None = None


def torch_wheels(mirrors: Mirrors, python: PythonVersion) -> list[Version]:
    """The builds in the user's wheel folders that this version of Python can use here."""
    supported = {*tags.cpython_tags(python), *tags.compatible_tags(python)}
    versions = []
    for file in (file for folder in mirrors.wheel_folders for file in folder.glob("torch-*.whl")):
        try:
            _, version, _, wheel_tags = parse_wheel_filename(file.name)
        except InvalidWheelFilename:
            continue
        if wheel_tags & supported:
            versions.append(version)
    return versions


def is_at_hand(
    plan: InstallPlan, project: Project, mirrors: Mirrors, python: PythonVersion
) -> bool:
    """Whether `install_torch` would find what it asks for in the user's wheel folders."""
    sources = torch_sources(plan, mirrors, wheel_at_hand(plan, project, mirrors, python))
    asked = {Version(source.version) for source in sources}
    return not asked.isdisjoint(torch_wheels(mirrors, python))


def wheel_at_hand(
    plan: InstallPlan, project: Project, mirrors: Mirrors, python: PythonVersion | None = None
) -> str | None:
    """The version of a fitting torch in the user's wheel folders."""
    versions = torch_wheels(mirrors, python or sys.version_info[:2])
    # A GPU's build is pinned, but any supported CPU build is as good as another.
    allowed = next(need.specifier for need in project.requirements("train") if need.name == "torch")
    cpu = [v for v in versions if plan.torch_kind == "cpu" and _is_for_cpu(v) and v in allowed]
    pinned = Version(plan.torch_version)
    exact = [v for v in (cpu or versions) if v.public == pinned.public and (cpu or v == pinned)]
    return str(max(exact or cpu)) if exact or cpu else None


def install_torch(
    uv: Uv, environment: Path, plans: Sequence[InstallPlan], project: Project
) -> None:
    """`plans` are for the cards that share this build."""
    python = version_of(python_in(environment)) or sys.version_info[:2]
    sources = torch_sources(
        plans[0], uv.mirrors, wheel_at_hand(plans[0], project, uv.mirrors, python)
    )
    with_torch(
        uv,
        plans,
        sources,
        lambda there, torch: there.install("Installing PyTorch", environment, torch),
    )


def with_torch(
    uv: Uv,
    plans: Sequence[InstallPlan],
    sources: Sequence[PackageSource],
    use: Callable[[Uv, str], T],
) -> T:
    """Calls `use` with the requirement and a uv for each source in turn, until it succeeds."""
    extras = sorted({extra for plan in plans for extra in Requirement(plan.requirement).extras})
    package = f"torch[{','.join(extras)}]" if extras else "torch"
    failures = []
    for source in sources:
        if source.notice:
            uv.reporter.notice(source.notice)
        mirrors = uv.mirrors.preferring(source.index) if source.index else uv.mirrors
        try:
            return use(replace(uv, mirrors=mirrors), f"{package}=={source.version}")
        except UvFailed as failure:
            if failure.disk_is_full:
                raise
            failures.append(failure)
    # The first explains most: the others only say that a mirror lacks this build.
    raise failures[0]


def install_around_torch(uv: Uv, environment: Path, requirements: Sequence[Requirement]) -> None:
    """Install the locked versions, with torch held: a package might want another build."""
    path = [str(site_packages(environment))]
    pins = [
        f"torch=={t.version}" for t in importlib.metadata.distributions(name="torch", path=path)
    ]
    # A vendor's index has few versions of what torch needs, so those come to the lock only now.
    pins += lock.unmet_pins(site_packages(environment) or environment)
    arguments = [*lock.lock_options(environment), *pins, *map(str, requirements)]
    uv.install("Installing the other packages", environment, *arguments)


def install_for_engine(uv: Uv, environment: Path, plan: InstallPlan, project: Project) -> None:
    """Every build of onnxruntime unpacks into the same folder, so there may be only one."""
    usual = project.requirements("train")
    if plan.onnxruntime:
        others = [wanted for wanted in usual if wanted.name != "onnxruntime"]
        for_gpu = lock.locked_onnxruntime(plan.onnxruntime)
        try:
            return install_around_torch(uv, environment, [*others, for_gpu])
        except UvFailed as failure:
            if failure.disk_is_full:
                raise
    install_around_torch(uv, environment, usual)
    if plan.onnxruntime:
        uv.reporter.notice(f"{plan.onnxruntime} could not be had, so captioning will use the CPU.")
    return None


def check_torch(environment: Path, plan: InstallPlan) -> None:
    build = read_torch_build(site_packages(environment) or environment)
    asked_for = TorchBuild(plan.torch_version, plan.torch_kind)
    if build == asked_for or (build and plan.torch_kind == "cpu"):
        return
    found = f"{build.version}, a {build.kind} build," if build else "none"
    raise ImpastoError(
        f"PyTorch {plan.torch_version} was asked for, but {found} was installed.",
        "Check that no mirror, constraint or override in your uv or pip settings replaces torch.",
    )


def _is_for_cpu(version: Version) -> bool:
    return (version.local or _pypi_build(None)) == "cpu"


def _pypi_build(system: System | None) -> str:
    """The build that PyPI and its mirrors have under the plain version number."""
    return "cu130" if (system or Host().system) == "linux" else "cpu"


def torch_sources(
    plan: InstallPlan, mirrors: Mirrors, at_hand: str | None, system: System | None = None
) -> list[PackageSource]:
    """Each place that may have the plan's torch, best first."""
    pinned = Version(plan.torch_version)
    build = pinned.local or plan.torch_kind
    sources = [PackageSource(at_hand)] if at_hand else []
    if plan.index is None:
        return [*sources, PackageSource(plan.torch_version)]
    if not mirrors.no_index:
        sources.append(PackageSource(plan.torch_version, plan.index))
    sources.append(PackageSource(f"{pinned.public}+{build}"))
    if build == _pypi_build(system):
        sources.append(PackageSource(pinned.public))
    elif build == "cpu":
        notice = (
            "No CPU build of PyTorch is in reach, so the general one is tried. "
            "It works the same, but brings about 3 GB of NVIDIA libraries."
        )
        sources.append(PackageSource(pinned.public, notice=notice))
    return sources
