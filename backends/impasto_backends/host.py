"""Wraps all of a backend's access to the machine, so that tests can fake any machine.

Nothing here raises for what is missing, forbidden or hanging: the answer is then None or empty.
Needs the standard library alone.
"""

import contextlib
import ctypes
import importlib.util
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from impasto_backends.win32 import WindowsApi
from impasto_system import bundle
from impasto_system.children import find_program, own_python, start_child

System = Literal["linux", "windows", "macos"]

TOOL_TIMEOUT_S = 8.0
# With these a tool would hide, renumber or rename the GPUs that it lists.
_MISLEADING_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
)
_SYSTEMS: dict[str, System] = {"win32": "windows", "darwin": "macos"}
THIS_SYSTEM = _SYSTEMS.get(sys.platform, "linux")


class Host(WindowsApi):
    """This machine. `preferences` override the `[preferences]` of the user's hardware.toml."""

    def __init__(self, preferences: Mapping[str, Any] | None = None) -> None:
        self.system = THIS_SYSTEM
        self.environ: Mapping[str, str] = os.environ
        self.preferences = dict(preferences or {})
        # Tools that timed out. They are not waited for a second time.
        self.unresponsive: set[str] = set()

    def variable(self, name: str) -> str | None:
        """Return a variable's value. Windows keeps the names in capitals."""
        return self.environ.get(name, self.environ.get(name.upper()))

    def is_arm(self) -> bool:
        # On Windows, `platform.machine` queries WMI, which is slow.
        return self.system != "windows" and platform.machine() in ("arm64", "aarch64")

    def is_wsl(self) -> bool:
        return self.system == "linux" and (
            "WSL_DISTRO_NAME" in self.environ or self.exists(Path("/dev/dxg"))
        )

    def system_folder(self) -> Path:
        """Return Windows' System32."""
        return Path(self.variable("SystemRoot") or r"C:\Windows", "System32")

    def data_folder(self) -> Path:
        from impasto_system import home

        return home.data_folder()

    def cache_folder(self) -> Path:
        from impasto_system import home

        return home.cache_folder()

    def torch_folder(self) -> Path | None:
        """Find this interpreter's torch without importing it."""
        spec = importlib.util.find_spec("torch")
        return Path(spec.origin).parent if spec and spec.origin else None

    def script_command(self, script: Path) -> list[str]:
        """Return the command that runs a helper script. A bundle starts itself for that."""
        if python := own_python():
            return [str(python), "-I", str(script)]
        return [sys.executable, bundle.HELPER_OPTION, script.stem]

    def read_text(self, path: Path) -> str | None:
        try:
            return path.read_text("utf-8-sig", "replace")
        except OSError:
            return None

    def list_folder(self, folder: Path) -> list[Path]:
        try:
            return sorted(folder.iterdir())
        except OSError:
            return []

    def exists(self, path: Path) -> bool:
        return os.access(path, os.F_OK)

    def may_use(self, device: Path) -> bool:
        return os.access(device, os.R_OK | os.W_OK)

    def owning_group(self, path: Path) -> tuple[str, bool] | None:
        """Return the file's group, and whether the user's account is listed in it."""
        if sys.platform == "win32":
            return None
        import grp
        import pwd

        try:
            group = grp.getgrgid(path.stat().st_gid)
            return group.gr_name, pwd.getpwuid(os.getuid()).pw_name in group.gr_mem
        except (OSError, KeyError):
            return None

    def which(self, tool: str) -> str | None:
        program = find_program(tool, self.environ.get("PATH", "").split(os.pathsep))
        return str(program) if program else None

    def run(self, tool: str, *arguments: str, timeout_s: float = TOOL_TIMEOUT_S) -> str | None:
        """Return what a tool printed, or None if it is missing or hangs.

        The exit status is ignored: these tools fail as a whole over one sensor or one card.
        """
        program = self.which(tool)
        if program is None or tool in self.unresponsive:
            return None
        try:
            process = start_child(
                [program, *arguments],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                environ={k: v for k, v in self.environ.items() if k not in _MISLEADING_VARIABLES},
                detached=True,
            )
        except OSError:
            return None
        try:
            output, _ = process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            self.unresponsive.add(tool)
            return None
        finally:
            if process.returncode is None:
                _abandon(process)
        return output.decode("utf-8", "replace")

    def nvml(self) -> Any:
        """Return NVIDIA's management library, initialised, or None."""
        import pynvml

        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return None
        return pynvml

    def add_library_folder(self, folder: Path) -> None:
        """Let libraries find their dependencies here; PATH does not do that on Windows."""
        if sys.platform == "win32":
            os.add_dll_directory(str(folder.absolute()))

    def load_library(self, path: Path) -> None:
        """Load a native library into this process. Raises OSError."""
        ctypes.CDLL(str(path.absolute()))


def _abandon(process: subprocess.Popen[bytes]) -> None:
    """Kill a tool (on POSIX, its process group). Wait briefly: it may be stuck in the driver."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate(timeout=0.2)
