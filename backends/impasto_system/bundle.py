"""Keeps a PyInstaller bundle, such as Impasto.exe, from affecting the programs that it starts.

A bundle points library searches and Tcl at its own folder, and children inherit that. An engine
would then load our OpenSSL or C++ runtime in place of its own.
"""

import ctypes
import os
import sys
from collections.abc import Mapping
from pathlib import Path

# This option makes the bundle run a helper script, since it has no python.exe to do so.
HELPER_OPTION = "--run-helper"


def bundle_folder() -> Path | None:
    """Return the folder of the bundle's files, or None if this is an ordinary Python."""
    folder = getattr(sys, "_MEIPASS", None)
    return Path(folder) if folder and getattr(sys, "frozen", False) else None


def without_bundle(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without what PyInstaller's loader and run-time hooks added."""
    bundle = bundle_folder()
    if bundle is None:
        return dict(environ)
    kept = {}
    for name, value in environ.items():
        # The loader puts its folder before the user's library path, and saves that under _ORIG.
        if name.startswith("_PYI_") or name in ("LD_LIBRARY_PATH_ORIG", "LIBPATH_ORIG"):
            continue
        # Entries are filtered by value, not by name, to cover the hooks of a later PyInstaller.
        entries = value.split(os.pathsep)
        if outside := [entry for entry in entries if not Path(entry).is_relative_to(bundle)]:
            kept[name] = os.pathsep.join(outside)
    return kept


def keep_libraries_private() -> None:
    """Replace SetDllDirectory, which children inherit, with a search path that they do not."""
    if sys.platform == "win32" and (bundle := bundle_folder()):
        os.add_dll_directory(str(bundle))
        ctypes.windll.kernel32.SetDllDirectoryW(None)


def keep_variables_private() -> None:
    """Remove the bundle's entries from `os.environ`. Call it after Tcl has found its files."""
    kept = without_bundle(os.environ)
    for name, value in list(os.environ.items()):
        if name not in kept:
            del os.environ[name]
        elif kept[name] != value:
            os.environ[name] = kept[name]
