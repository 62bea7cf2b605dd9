"""An error that nobody foresaw becomes a message too, and its traceback goes to a file."""

import contextlib
import time
import traceback

from impasto_system.errors import ImpastoError
from impasto_system.home import data_folder

_LARGEST_LOG_BYTES = 2**20


def explained(error: BaseException) -> ImpastoError:
    if isinstance(error, ImpastoError):
        return error
    log = data_folder() / "window.log"
    with contextlib.suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        mode = "w" if log.exists() and log.stat().st_size > _LARGEST_LOG_BYTES else "a"
        with log.open(mode, encoding="utf-8", errors="replace") as file:
            print(time.strftime("--- %Y-%m-%d %H:%M:%S"), file=file)
            traceback.print_exception(error, file=file)
    summary = (str(error).strip().splitlines() or [type(error).__name__])[-1][:200].rstrip(".")
    return ImpastoError(
        f"Something went wrong in the window: {summary}.",
        f"Your runs are not affected. If it happens again, please report it with {log}.",
    )
