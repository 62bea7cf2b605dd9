"""Starts child processes with no shell, no console window and none of the bundle's variables.

Needs the standard library alone, since the start scripts use it. They are the only code that
also starts children directly, because those share the user's terminal.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from impasto_system import bundle

Command = Sequence[str | Path]
Stream = int | IO[bytes] | None

# For a Python whose output goes to a log, whatever the system's code page.
PYTHON_OUTPUT = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:replace"}


def start_child(
    command: Command,
    *,
    environ: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: Stream = subprocess.DEVNULL,
    stdout: Stream = None,
    stderr: Stream = None,
    detached: bool = False,
) -> subprocess.Popen[bytes]:
    """Start a program, or raise OSError. A `detached` one gets neither Ctrl-C nor SIGHUP."""
    flags = 0
    if sys.platform == "win32":
        # The child gets a hidden console. With none, each of its own children would open one.
        flags = subprocess.CREATE_NO_WINDOW | (
            subprocess.CREATE_NEW_PROCESS_GROUP if detached else 0
        )
    return subprocess.Popen(
        command,
        env=bundle.without_bundle(os.environ if environ is None else environ),
        cwd=cwd,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=detached,
        creationflags=flags,
    )


def child_output(command: Command, timeout_s: float = 60) -> bytes | None:
    """Return what a program prints, or None if it could not start, failed or took too long."""
    try:
        with start_child(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                output, _ = process.communicate(timeout=timeout_s)
            finally:
                process.kill()
    except (OSError, subprocess.TimeoutExpired):
        return None
    return output if process.returncode == 0 else None


def find_program(name: str, folders: Iterable[str | Path]) -> Path | None:
    """Find a program in `folders`, never in the current one, which may be an untrusted dataset.

    Given a bare name, `shutil.which` looks there first on Windows, whatever its `path`.
    """
    places = [Path(name)] if Path(name).is_absolute() else [Path(each, name) for each in folders]
    needs_ending = sys.platform == "win32" and not Path(name).suffix
    endings = (".exe", ".bat", ".cmd") if needs_ending else ("", ".exe")  # WSL can run .exe.
    paths = (f"{place}{end}" for end in endings for place in places if place.is_absolute())
    return next((Path(found) for path in paths if (found := shutil.which(path))), None)


def own_python() -> Path | None:
    """Return this interpreter, to start a child with, or None in a bundle."""
    if bundle.bundle_folder():
        return None
    python = Path(sys.executable)
    # pythonw.exe gets no console, not even a hidden one.
    return python.with_name("python.exe") if python.name.lower() == "pythonw.exe" else python
