"""Keeps a checkout's own environments current, and runs in them, for start.sh and start.bat."""

import contextlib
import hashlib
import importlib.util
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from impasto_installers import interpreters
from impasto_installers.uv import Uv, UvFailed, python_in, say_downloads, site_packages
from impasto_system.children import find_program
from impasto_system.errors import ImpastoError
from impasto_system.files import WriteFailed, rename, write_atomically

_TOOLS = ".venv-tools"
_STAMP = "impasto-stamp"
_LOCK = "resources/impasto_resources/lock/libraries.txt"
_MOST_TEST_WORKERS = 8
_NEW_ENOUGH = "import sys; sys.exit(sys.version_info < (3, 11))"


def can_start(root: Path) -> bool:
    """Tell whether this Python can run Impasto and get hold of uv."""
    # The Microsoft Store's Python hides its writes from other programs, and cannot load ZLUDA.
    if sys.maxsize < 2**32 or "WindowsApps" in sys.base_prefix:
        return False
    return bool(_existing_uv(root) or any(map(importlib.util.find_spec, ("pip", "ensurepip"))))


def launch(root: Path, arguments: list[str]) -> int:
    try:
        if arguments[:1] == ["test"]:
            return _run_tests(root, arguments[1:])
        python = _prepare(root, root / ".venv", _install_project)
        if not arguments:
            python = _with_smooth_fonts(root, python)
        # Messages name the start script, since its users have no `impasto` on their PATH.
        os.environ["IMPASTO_COMMAND"] = _start_script(root)
        os.environ["IMPASTO_START_SCRIPT"] = str(root / "start.sh")  # For a desktop entry.
        return _become([str(python), "-P", "-m", "impasto", *arguments])
    except ImpastoError as error:
        _say(f"Error: {error.cause}\n{error.remedy}")
        if "--json" in arguments:
            print(json.dumps({"error": {"cause": error.cause, "remedy": error.remedy}}))
        return error.exit_status
    except KeyboardInterrupt:
        return 130


def _run_tests(root: Path, arguments: list[str]) -> int:
    python = _prepare(root, root / ".venv-dev", _install_for_development)
    if not Path.cwd().is_relative_to(root.resolve()):
        os.chdir(root)
    # Each worker loads torch, and starts engines that load it again.
    workers = ["-n", "logical", f"--maxprocesses={_MOST_TEST_WORKERS}", "--dist=loadgroup"]
    return _become([str(python), "-m", "pytest", *workers, "--durations=40", *arguments])


def _prepare(root: Path, environment: Path, install: Callable[[Uv, Path, Path], None]) -> Path:
    """Install whatever has changed, and return the environment's Python."""
    python, stamp = python_in(environment), environment / _STAMP
    place = _digest(os.fsencode(root.resolve()))
    needs = b"".join((root / name).read_bytes() for name in ("pyproject.toml", _LOCK))
    wanted = f"{place} {_digest(needs)}"

    def stamped() -> str:
        return stamp.read_text("latin-1") if stamp.exists() and python.exists() else ""

    # The start scripts try the environment's Python first, which usually spares a subprocess.
    alive = Path(sys.prefix) == environment or interpreters.succeeds(python, "")
    if alive and stamped() == wanted:
        return python
    try:
        with _one_at_a_time(root / _TOOLS):
            alive = interpreters.succeeds(python, _NEW_ENOUGH)
            if alive and stamped() == wanted:
                return python
            _say(f"Setting up {environment}. This is done once, and again after an update.")
            uv = Uv(_existing_uv(root) or _fetch_uv(root / _TOOLS), log=say_downloads)
            if not alive:
                shutil.rmtree(environment, ignore_errors=True)
                uv.create_environment(environment, interpreters.python_for_window())
            install(uv, root, environment)
            write_atomically(stamp, wanted)
    except OSError as error:
        raise WriteFailed(environment, error) from error
    except UvFailed:
        # A failed uv leaves the old packages intact. The app may run on them, but tests must not.
        if install is not _install_project or not stamped().startswith(place):
            raise
        _say("The update failed, so Impasto starts with the packages that it had before.")
    return python


def _install_project(uv: Uv, root: Path, environment: Path) -> None:
    # The paths are relative, since uv would parse a `#` or a bracket as requirement syntax.
    arguments = ["--reinstall-package", "impasto", "--editable", os.path.relpath(root, environment)]
    arguments += ["--constraints", os.path.relpath(root / _LOCK, environment)]
    uv.install("Installing Impasto", environment, *arguments)
    for file in site_packages(environment).glob("*impasto*.pth"):
        write_atomically(file, interpreters.ascii_path_file(file.read_bytes()))


def _install_for_development(uv: Uv, root: Path, environment: Path) -> None:
    _install_project(uv, root, environment)
    command = [str(python_in(environment)), "-I", "-m", "impasto_installers.development"]
    if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise ImpastoError("The tests' packages were not installed.", "See the lines above.")


def _existing_uv(root: Path) -> Path | None:
    folders = [python_in(root / ".venv").parent, root / _TOOLS, *map(Path, os.get_exec_path())]
    return find_program("uv", folders)


def _fetch_uv(tools: Path) -> Path:
    """Download uv through pip, which knows the user's mirrors."""
    name = "uv.exe" if sys.platform == "win32" else "uv"
    with tempfile.TemporaryDirectory(dir=tools, ignore_cleanup_errors=True) as scratch:
        python = Path(sys.executable)
        if not importlib.util.find_spec("pip"):
            python = python_in(Path(scratch))
            subprocess.run([sys.executable, "-I", "-m", "venv", scratch], stdout=sys.stderr)
        download = ["download", "--quiet", "--no-input", "--only-binary=:all:", "--dest", scratch]
        command = [str(python), "-P", "-m", "pip", *download, "uv>=0.11"]
        pip = subprocess.run(command, capture_output=True, errors="replace", text=True)
        if file := next(Path(scratch).glob("uv-*.whl"), None):
            with zipfile.ZipFile(file) as wheel:
                member = next(m for m in wheel.namelist() if m.endswith(f"/scripts/{name}"))
                program = Path(wheel.extract(member, scratch))
            program.chmod(0o755)
            rename(program, tools / name)
            return tools / name
    raise ImpastoError(
        f"pip could not download uv, which installs Impasto's packages.\n{pip.stderr.strip()}",
        "Check the connection and your pip mirror settings, or install uv yourself.",
    )


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("ab") as file:
        if not _try_lock(file):
            _say("Waiting for another start of Impasto to finish setting up.")
            while not _try_lock(file):
                time.sleep(0.2)
        yield


def _try_lock(file: BinaryIO) -> bool:
    """Lock a file without blocking. The OS releases the lock however this process ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _start_script(root: Path) -> str:
    """Return the start script as it is typed in the user's current folder."""
    is_here = root.samefile(os.curdir)
    if sys.platform == "win32":
        return r".\start.bat" if is_here else subprocess.list2cmdline([root / "start.bat"])
    return "./start.sh" if is_here else shlex.quote(str(root / "start.sh"))


def _with_smooth_fonts(root: Path, python: Path) -> Path:
    """Return the Python for the window.

    A Python with smooth fonts that was installed later gets its own environment. Rebuilding `.venv`
    would break running engines, and leave nothing that starts if the download fails.
    """
    has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform != "linux" or not has_screen or interpreters.has_smooth_fonts(python):
        return python
    if interpreters.has_smooth_fonts(interpreters.python_for_window()):
        try:
            return _prepare(root, root / ".venv-window", _install_project)
        except ImpastoError as error:
            _say(f"{error}\nGoing on without smooth fonts.")
    # With no Tk at all, the window gives this advice itself.
    elif interpreters.succeeds(python, "import tkinter"):
        advice = interpreters.how_to_install_tk()
        _say(f"This Python's Tk has only jagged fonts. {advice}, then start again.")
    return python


def _become(command: list[str]) -> int:
    if sys.platform != "win32":
        os.execv(command[0], command)
    # Windows cannot replace a process. Ctrl-C reaches the child too, and is the child's to handle.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
