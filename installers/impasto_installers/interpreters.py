"""Chooses the Python that an environment is made from, and makes `.pth` files locale-proof."""

import contextlib
import platform
import shutil
import sys
from pathlib import Path

from impasto_system.children import child_output

PythonVersion = tuple[int, int]

# The Microsoft Store's Python hides what it writes from other programs, and cannot load ZLUDA.
_VERSION_CHECK = (
    "import sys; print(*sys.version_info[:2]); "
    "sys.exit(sys.maxsize < 2**32 or 'WindowsApps' in sys.base_prefix)"
)
# Querying Tk needs a display, so this checks whether it has loaded libXft instead.
_SMOOTH_FONTS_CHECK = (
    "import sys, tkinter; "
    "sys.exit(sys.version_info < (3, 11) or b'libXft' not in open('/proc/self/maps', 'rb').read())"
)
_TK_PACKAGES = {
    "debian": "sudo apt install python3-tk",
    "fedora": "sudo dnf install python3-tkinter",
    "arch": "sudo pacman -S tk",
    "suse": "sudo zypper install python3-tk",
}
# If the system's Python is too old for Impasto, a newer Python is needed along with its Tk.
_PYTHON_AND_TK_PACKAGES = {
    "debian": "sudo apt install python3.11 python3.11-tk",
    "fedora": "sudo dnf install python3.11-tkinter",
    "suse": "sudo zypper install python311-tk",
}
_SYSTEM_PYTHON = Path("/usr/bin/python3")


def base_python() -> Path:
    """Return the base interpreter, since a venv may be deleted. Do not call this in a bundle."""
    if sys.platform == "win32":
        return Path(sys.base_prefix, "python.exe")
    return Path(getattr(sys, "_base_executable", sys.executable))


def succeeds(python: Path, code: str) -> bool:
    return child_output([python, "-I", "-c", code]) is not None


def parse_version(version: str) -> PythonVersion:
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


def version_of(python: Path) -> PythonVersion | None:
    """Return a Python's version, or None if it does not start or is of a kind that cannot train."""
    match (child_output([python, "-I", "-c", _VERSION_CHECK]) or b"").split():
        case [*_, major, minor]:
            return int(major), int(minor)
    return None


def has_smooth_fonts(python: Path) -> bool:
    """Tell whether a Linux Python has a Tk with Xft, without which fonts are bitmaps."""
    return succeeds(python, _SMOOTH_FONTS_CHECK)


def python_for_window() -> Path:
    """Return this Python, or another if only that one's Tk has antialiased fonts."""
    if sys.platform != "linux":
        return base_python()
    names = ("python3", str(_SYSTEM_PYTHON), "python3.12", "python3.13", "python3.11", "python3.14")
    others = (Path(found) for found in map(shutil.which, names) if found)
    return next(filter(has_smooth_fonts, (base_python(), *others)), base_python())


def how_to_install_tk() -> str:
    release: dict[str, str] = {}
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
    families = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    is_old = succeeds(_SYSTEM_PYTHON, "import sys; sys.exit(sys.version_info >= (3, 11))")
    packages = _PYTHON_AND_TK_PACKAGES if is_old else _TK_PACKAGES
    known = (f"Run `{packages[name]}`" for name in families if name in packages)
    anywhere = "Install your system's Tk package for Python 3.11 or later (often python3-tk)"
    return next(known, anywhere)


def ascii_path_file(content: bytes) -> bytes:
    """Rewrite a `.pth` file in ASCII. Before 3.13, Python reads it in the locale's encoding."""
    lines = content.decode("utf-8", "surrogateescape").splitlines()
    escaped = (
        line if line.isascii() else f"import sys; sys.path.append({line!a})" for line in lines
    )
    return "\n".join(escaped).encode()
