"""Opens the window, or explains why it cannot open."""

import os
import signal

from impasto_system import bundle
from impasto_system.errors import ImpastoError

_WITHOUT = "Every command works without the window: see `impasto --help`."


def open_window() -> None:
    try:
        import tkinter
    except ImportError as error:
        from impasto_installers.interpreters import how_to_install_tk

        raise ImpastoError(
            "The window needs tkinter, and this Python has none.",
            f"{how_to_install_tk()}, then start again. {_WITHOUT}",
        ) from error
    from impasto.gui.jobs import explained, jobs
    from impasto.gui.window import Window

    try:
        window = Window()
    except tkinter.TclError as error:
        reason = str(error).partition("\n")[0]
        remedy = f"Start Impasto from a desktop, or connect with `ssh -X`. {_WITHOUT}"
        if bundle.bundle_folder():
            remedy = "Some of Impasto's files may be missing. Install it again; your runs stay."
        raise ImpastoError(f"The window cannot open: {reason}.", remedy) from error
    except Exception as error:
        raise explained(error) from error
    # File managers, players and browsers would otherwise inherit the bundle's variables.
    bundle.keep_variables_private()
    for number in (signal.SIGINT, signal.SIGTERM):
        # An idle task could run inside any widget's redrawing, and closing may ask a question.
        signal.signal(number, lambda *_: window.root.after(0, window.close))
    try:
        window.root.mainloop()
    except tkinter.TclError:
        # On Windows, customtkinter handles events before the loop, and fails if one closed us.
        if window.root.children:
            raise
    if not jobs.finish():
        # Python's shutdown kills a thread where it stands, which aborts inside pydantic's Rust.
        os._exit(0)
