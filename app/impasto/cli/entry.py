"""The entry points of a bundle's two programs, and of `impasto-window`."""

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
    """Start with no terminal, where an error that is only printed would never be seen."""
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
        # Windows gives a windowed program none, and libraries write to them all the same.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115
    if bundle.bundle_folder() is None:
        return
    bundle.keep_libraries_private()
    os.environ.setdefault("IMPASTO_COMMAND", "impasto-cli")
    # The bundle is also its own helper processes.
    multiprocessing.freeze_support()
    if sys.argv[1:3] == [bundle.HELPER_OPTION, "hip_query"]:
        from impasto_backends.detectors import hip_query

        hip_query.main(*sys.argv[3:])
        sys.exit()


def _show(message: str) -> None:
    print(message, file=sys.stderr)
    if sys.platform == "win32":
        import ctypes

        # The system's own box, since Tk may be what failed.
        error_icon = 0x10
        with contextlib.suppress(OSError):
            ctypes.windll.user32.MessageBoxW(None, message, "Impasto", error_icon)
