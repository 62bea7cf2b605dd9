"""Fills a folder for `setup --wheels` on a connected machine, which may be of another system.

`pip download --platform` would leave out what only that system needs. uv resolves for it rightly
but saves no wheels, so it lists them, and we fetch what it names.
"""

import copy
import os
import tempfile
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from impasto_backends.base import InstallPlan
from impasto_backends.host import Host, System
from impasto_backends.registry import get_backend
from impasto_backends.tables import ZludaRelease, load_tables
from impasto_installers import downloads, lock, packages
from impasto_installers.interpreters import parse_version
from impasto_installers.project import running_project
from impasto_installers.uv import Uv, UvFailed
from impasto_installers.wheel_folder import PYTHON_ARCHIVES
from impasto_system.children import own_python
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed


@dataclass(frozen=True)
class _Platform:
    # As uv names it for wheels, and for builds of Python.
    wheels: str
    python: str
    backends: tuple[str, ...]


PLATFORMS: dict[str, _Platform] = {
    "windows": _Platform(
        "x86_64-pc-windows-msvc", "windows-x86_64-none", ("cuda", "rocm", "zluda", "xpu", "cpu")
    ),
    "linux": _Platform("x86_64-manylinux_2_28", "linux-x86_64-gnu", ("cuda", "rocm", "xpu", "cpu")),
    "macos": _Platform("aarch64-apple-darwin", "macos-aarch64-none", ("mps", "cpu")),
}
# uv assumes an older macOS than torch is built for.
_OLDEST_MACOS = "14.0"
# The address of each file of a package, with its SHA-256 where the index gives one.
_Files = dict[str, str | None]


@dataclass(frozen=True)
class WheelhouseSpec:
    """What a folder is filled with."""

    system: System
    plan: InstallPlan
    # A third party's, and so fetched only on consent.
    zluda: ZludaRelease | None

    @classmethod
    def of(cls, host: Host, system: System, backend: str, torch: str | None = None) -> Self:
        """`host` has the preferences, among them an AMD card's architecture."""
        driver, there, tables = get_backend(backend), copy.copy(host), load_tables(host)
        if backend not in (possible := PLATFORMS[system].backends):
            cause = f"The {backend} backend does not run on {system}."
            raise Refused(cause, f"Choose from {', '.join(possible)}.")
        there.system = system
        plans = [driver.install_plan(there, None)]
        # The other backends' problems are those of this machine, which need have no card.
        if backend == "rocm" and tables.preferences.arch is None:
            raise Refused("ROCm's packages depend on the card.", "Name it, as in `--arch gfx1100`.")
        if backend == "rocm" and plans[0].problems:
            raise Refused(plans[0].problems[0].cause, "Choose another backend.")
        while fallback := plans[-1].fallback:
            plans.append(fallback)
        if backend == "cuda":
            plans += [driver.plan_for_wheel(there, row) for row in tables.wheels if row[:2] == "cu"]
        plan = next((each for each in plans if torch in (None, each.torch_version)), None)
        if plan is None:
            known = ", ".join(dict.fromkeys(each.torch_version for each in plans))
            raise Refused(f"The {backend} backend has no PyTorch {torch}.", f"It has {known}.")
        return cls(system, plan, tables.zluda if backend == "zluda" else None)


def fill(folder: Path, spec: WheelhouseSpec, uv: Uv) -> None:
    """Adds to what is there, so that a second try goes on where the first ended."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Not in the folder: a USB stick cannot hold the links that uv makes.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            by_package = _torch_files(spec, uv, Path(scratch))
            by_package |= _other_files(spec, uv, Path(scratch), by_package)
            files = {url: sha256 for each in by_package.values() for url, sha256 in each.items()}
            for build in spec.zluda.builds.values() if spec.zluda else ():
                files[build.url] = build.sha256
            for url, sha256 in files.items():
                _fetch(url, sha256, folder, uv)
            _add_python(folder, spec, uv, Path(scratch))
    except OSError as error:
        raise WriteFailed(folder, error) from error


def _torch_files(spec: WheelhouseSpec, uv: Uv, scratch: Path) -> dict[str, _Files]:
    plan, at_hand = spec.plan, None
    if spec.system == Host().system:
        python = parse_version(plan.python)
        at_hand = packages.wheel_at_hand(plan, running_project(), uv.mirrors, python)
    sources = packages.torch_sources(plan, uv.mirrors, at_hand, spec.system)
    return packages.with_torch(
        uv, [plan], sources, lambda there, torch: _resolve([torch], spec, there, scratch)
    )


def _other_files(
    spec: WheelhouseSpec, uv: Uv, scratch: Path, of_torch: Collection[str]
) -> dict[str, _Files]:
    """Resolve the locked versions, also of the libraries that torch needs."""
    # setuptools builds whatever is published only as source, such as AMD's `rocm`.
    wanted = ["setuptools", *map(str, running_project().requirements("train"))]
    wanted += [name for name, _ in lock.read_pins(lock.LIBRARIES) if name in of_torch]
    (scratch / "no-torch.txt").write_text("torch; sys_platform == 'none'\n", "utf-8")
    options = ("--override", "no-torch.txt", *lock.lock_options(scratch))
    if spec.plan.onnxruntime:
        for_gpu = str(lock.locked_onnxruntime(spec.plan.onnxruntime))
        try:
            return _resolve([*wanted, for_gpu], spec, uv, scratch, *options)
        except UvFailed:
            uv.reporter.notice(f"{spec.plan.onnxruntime} could not be had, and is left out.")
    return _resolve(wanted, spec, uv, scratch, *options)


def _resolve(
    requirements: list[str], spec: WheelhouseSpec, uv: Uv, scratch: Path, *options: str
) -> dict[str, _Files]:
    """The files of each package that they need."""
    result = scratch / "pylock.toml"
    result.unlink(missing_ok=True)
    (scratch / "wanted.txt").write_text("\n".join(requirements), "utf-8")
    arguments = ["pip", "compile", "--quiet", "wanted.txt", "--output-file", result.name, *options]
    if python := own_python():
        arguments += ["--python", str(python)]
    if uv.mirrors.no_index:
        arguments.append("--no-index")
    arguments += options_for(spec.system, spec.plan.python)
    for_any_system(uv).run("Choosing packages", arguments, scratch)
    return {
        package["name"]: {
            file.get("url") or (scratch / file["path"]).resolve().as_uri(): (
                file.get("hashes", {}).get("sha256")
            )
            for file in package.get("wheels") or [package["sdist"]]
        }
        for package in tomllib.loads(result.read_text("utf-8")).get("packages", [])
    }


def options_for(system: str, python: str) -> list[str]:
    """What makes a uv from `for_any_system` resolve for that system and Python."""
    return ["--python-platform", PLATFORMS[system].wheels, "--python-version", python]


def for_any_system(uv: Uv) -> Uv:
    macos = os.environ.get("MACOSX_DEPLOYMENT_TARGET", _OLDEST_MACOS)
    return _with(uv, MACOSX_DEPLOYMENT_TARGET=macos)


def _fetch(url: str, sha256: str | None, folder: Path, uv: Uv) -> None:
    target = folder / downloads.file_name(url)
    if not (target.is_file() and sha256 in (None, downloads.sha256_of(target))):
        downloads.save(url, sha256, target, uv.mirrors, uv.reporter, f"Downloading {target.name}")


def _add_python(folder: Path, spec: WheelhouseSpec, uv: Uv, scratch: Path) -> None:
    """uv checks the archive against a hash that it carries, and keeps it if it is given a place."""
    build = f"cpython-{spec.plan.python}-{PLATFORMS[spec.system].python}"
    arguments = ["python", "install", "--no-bin", "--no-registry", "--install-dir", "python", build]
    try:
        _with(uv, UV_PYTHON_CACHE_DIR=str(scratch / "kept")).run(
            "Fetching Python", arguments, scratch
        )
    except UvFailed as failure:
        if failure.disk_is_full:
            raise
        uv.reporter.notice(
            f"{failure.cause}\nThe other machine will need Python {spec.plan.python} installed."
        )
        return
    for archive in (scratch / "kept").glob(PYTHON_ARCHIVES):
        _fetch(archive.as_uri(), downloads.sha256_of(archive), folder, uv)


def _with(uv: Uv, **variables: str) -> Uv:
    return replace(uv, mirrors=replace(uv.mirrors, variables=uv.mirrors.variables | variables))
