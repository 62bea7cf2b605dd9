"""Builds the portable zip and the installer into dist/, on Windows or under Wine.

Run it in the checkout as `python -m installers.windows.build`, with Impasto installed.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from packaging.version import Version

from impasto import __version__

from . import licences
from .toolchain import FOR_WINDOWS, LOCKED, ROOT, fetch_conda_packages, fetch_python, uv
from .wine import TOOLS, new_prefix, windows_path

HERE = Path(__file__).parent
NOTICES = "THIRD-PARTY-LICENCES.txt"
_MOST_BYTES = 80_000_000
_PYINSTALLER = "pyinstaller>=6.22,<7"


class BuildFailed(Exception):
    pass


@dataclass(frozen=True)
class Release:
    folder: Path
    portable: Path
    installer: Path

    def sizes(self) -> dict[str, int]:
        unpacked = sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())
        packed = {file.name: file.stat().st_size for file in (self.portable, self.installer)}
        return packed | {"unpacked": unpacked}


def build(work: Path, out: Path, wine: dict[str, str] | None) -> Release:
    """Build the release in the empty folder `work`. `wine` has a prefix's variables, if any."""
    python = fetch_python()
    uv("build", "--wheel", "--out-dir", work / "wheel", ROOT)
    [wheel] = work.glob("wheel/*.whl")
    uv("pip", "install", *FOR_WINDOWS, *LOCKED, "--target", work / "site", wheel, _PYINSTALLER)
    _freeze(work, python, wine)
    folder = work / "dist/Impasto"
    # PyInstaller only warns if Tk is missing.
    if not (folder / "_internal/_tkinter.pyd").exists():
        raise BuildFailed(f"The bundle has no Tk. Delete {python}, and build again.")
    _add_licences(folder, work, python)

    out.mkdir(parents=True, exist_ok=True)
    name = f"Impasto-{__version__}-windows"
    release = Release(folder, out / f"{name}.zip", out / f"{name}-setup.exe")
    with ThreadPoolExecutor() as pool:
        zipping = pool.submit(shutil.make_archive, str(out / name), "zip", folder.parent, "Impasto")
        make_installer(folder, __version__, release.installer)
        zipping.result()
    require_small(release)
    return release


def require_small(release: Release) -> None:
    if (size := max(f.stat().st_size for f in (release.portable, release.installer))) > _MOST_BYTES:
        release.portable.unlink()
        release.installer.unlink()
        raise BuildFailed(f"A download would have {size:,} bytes. The limit is {_MOST_BYTES:,}.")


def _freeze(work: Path, python: Path, wine: dict[str, str] | None) -> None:
    native = windows_path if wine else str
    search = f"{native(python)};{native(python / 'Library/bin')}"
    command = [str(python / "python.exe"), "-s", "-m", "PyInstaller", native(HERE / "impasto.spec")]
    variables = {"PYTHONPATH": native(work / "site")}
    variables["TCL_LIBRARY"] = native(python / "Library/lib/tcl8.6")
    if wine:
        command, variables = ["wine", *command], wine | variables | {"WINEPATH": search}
    else:
        # PATH holds no other folders, or PyInstaller would bundle their DLLs.
        system = Path(os.environ["SYSTEMROOT"], "System32")
        variables = dict(os.environ) | variables | {"PATH": f"{search};{system}"}
    # Output goes through pipes: under Wine, Python cannot write to a file that Linux opened.
    result = subprocess.run(command, cwd=work, env=variables, input=b"", capture_output=True)
    if result.returncode:
        raise BuildFailed(f"PyInstaller failed:\n{result.stderr.decode(errors='replace')[-4000:]}")


def _add_licences(folder: Path, work: Path, python: Path) -> None:
    known = [*licences.wheels_in(work / "site"), *licences.conda_packages_in(python)]
    sources = json.loads((work / "sources.json").read_bytes())
    bundled = [each for each in licences.owners_of(sources, known) if each.name != "impasto"]
    missing = _texts_that_wheels_lack(work)
    for component in bundled:
        component.texts += missing.get(component.name, [])
        licences.check_terms(component)
    licences.check_code(f for f in folder.rglob("*") if f.suffix in (".dll", ".exe", ".pyd"))
    (folder / NOTICES).write_text(licences.notices(bundled), "utf-8", newline="\r\n")
    shutil.copy(ROOT / "LICENSE", folder / "LICENSE.txt")


def _texts_that_wheels_lack(work: Path) -> dict[str, list[str]]:
    # These three are fetched only for their copies of the licences of pi-heif's DLLs.
    uv("pip", "install", *FOR_WINDOWS, "--no-deps", "--target", work / "lgpl", "pygithub==2.5.0")
    runtimes = fetch_conda_packages("mingw", "libgcc", "libwinpthread")
    lenders = [*licences.wheels_in(work / "lgpl"), *licences.conda_packages_in(runtimes)]
    tkdnd = licences.read_text(work / "site/tkinterdnd2/tkdnd/win-x64/tkdnd.tcl")
    return {
        "nvidia-ml-py": [licences.read_text(work / "site/pynvml.py").partition("\n\n")[0]],
        "pi-heif": [text for lender in lenders for text in lender.texts],
        "tkinterdnd2": [tkdnd.partition("\n\n")[0]],
        "tokenizers": [licences.read_text(ROOT / "LICENSE")],
    }


def make_installer(folder: Path, version: str, installer: Path) -> None:
    """Run NSIS. The uninstaller names each file, so that it cannot delete one that is not ours."""
    removals = []
    for path in sorted(folder.rglob("*"), reverse=True):
        name = str(PureWindowsPath(path.relative_to(folder))).replace("$", "$$")
        removals.append(f'{"RMDir" if path.is_dir() else "Delete"} "$INSTDIR\\{name}"')
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "removals.nsh")
        listing.write_text("\n".join(removals), "utf-8-sig")
        defines = {
            "FILES": folder / "*",
            "REMOVALS": listing,
            "VERSION": version,
            "NUMBERS": ".".join(map(str, (*Version(version).release, 0, 0, 0)[:4])),
            "ICON": ROOT / "resources/impasto_resources/icon.ico",
            "OUT": installer,
        }
        options = [f"-D{name}={value}" for name, value in defines.items()]
        subprocess.run(["makensis", "-V2", "-WX", *options, HERE / "impasto.nsi"], check=True)


def main() -> None:
    is_windows = sys.platform == "win32"
    needed = ["makensis", *(["micromamba"] if is_windows else TOOLS)]
    if missing := [tool for tool in needed if not shutil.which(tool)]:
        sys.exit(f"The build needs {', '.join(missing)} on the PATH. See docs/contributing.md.")
    work = ROOT / "build/windows"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    with contextlib.nullcontext() if is_windows else new_prefix(work / "prefix") as wine:
        try:
            release = build(work, ROOT / "dist", wine)
        except (BuildFailed, licences.BadLicence) as error:
            sys.exit(str(error))
    for name, size in release.sizes().items():
        print(f"{size / 1e6:6.1f} MB  {name}")


if __name__ == "__main__":
    main()
