"""The entry points of the PyInstaller bundle's two programs, and of `impasto-window`."""

import contextlib
import multiprocessing
import os
import sys

from impasto_system import bundle
from impasto_system.errors import ImpastoError


def console() -> None:
    _begin()
    from impasto.cli.main import main

    main()


def window() -> None:
    """Open the window without a terminal, and show a failure in a message box on Windows."""
    _begin()
    from impasto.cli.main import main
    from impasto.gui.launch import open_window

    if sys.argv[1:]:
        return main()
    try:
        return open_window()
    except ImpastoError as error:
        _show(f"{error.cause}\n\n{error.remedy}")
        sys.exit(error.exit_status)


def _begin() -> None:
    for name in ("stdout", "stderr"):
        # A windowed program on Windows has no stdout or stderr, but libraries write to both.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115
    if bundle.bundle_folder() is None:
        return
    bundle.keep_libraries_private()
    os.environ.setdefault("IMPASTO_COMMAND", "impasto-cli")
    # A bundle has no interpreter to start, so it runs itself for its child processes.
    multiprocessing.freeze_support()
    if sys.argv[1:3] == [bundle.HELPER_OPTION, "hip_query"]:
        from impasto_backends.detectors import hip_query

        hip_query.main(*sys.argv[3:])
        sys.exit()


def _show(message: str) -> None:
    print(message, file=sys.stderr)
    if sys.platform == "win32":
        import ctypes

        # This is Windows' native message box, since Tk may be what failed.
        error_icon = 0x10
        with contextlib.suppress(OSError):
            ctypes.windll.user32.MessageBoxW(None, message, "Impasto", error_icon)
