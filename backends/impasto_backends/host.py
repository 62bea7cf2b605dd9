"""The only way that a backend sees the machine, so that tests can hand it any machine.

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

from impasto_backends import win32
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


class Host:
    """This machine. `preferences` go before the `[preferences]` of the user's hardware.toml."""

    def __init__(self, preferences: Mapping[str, Any] | None = None) -> None:
        self.system: System = _SYSTEMS.get(sys.platform, "linux")
        self.environ: Mapping[str, str] = os.environ
        self.preferences = dict(preferences or {})
        # Tools that timed out. They are not waited for a second time.
        self.unresponsive: set[str] = set()

    def variable(self, name: str) -> str | None:
        """A variable's value. Windows keeps the names in capitals."""
        return self.environ.get(name, self.environ.get(name.upper()))

    def is_arm(self) -> bool:
        # On Windows this question would go to WMI, which is slow.
        return self.system != "windows" and platform.machine() in ("arm64", "aarch64")

    def is_wsl(self) -> bool:
        return self.system == "linux" and (
            "WSL_DISTRO_NAME" in self.environ or self.exists(Path("/dev/dxg"))
        )

    def system_folder(self) -> Path:
        """Windows' System32."""
        return Path(self.variable("SystemRoot") or r"C:\Windows", "System32")

    def data_folder(self) -> Path:
        from impasto_system import home

        return home.data_folder()

    def cache_folder(self) -> Path:
        from impasto_system import home

        return home.cache_folder()

    def torch_folder(self) -> Path | None:
        """Where this interpreter's torch is, found without importing it."""
        spec = importlib.util.find_spec("torch")
        return Path(spec.origin).parent if spec and spec.origin else None

    def python(self) -> str | None:
        """An interpreter for child processes. A frozen program has none."""
        python = own_python()
        return str(python) if python else None

    def script_command(self, script: Path) -> list[str]:
        """Runs one of our helper scripts in a process of its own. A bundle starts itself."""
        python = self.python()
        if python is None:
            return [sys.executable, bundle.HELPER_OPTION, script.stem]
        return [python, "-I", str(script)]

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
        """The file's group, and whether the user's account is listed in it."""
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
        """What the tool printed, or None if it is missing or hangs.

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
                apart=True,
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

    def registry_values(self, key: str) -> dict[str, Any]:
        """The values of a key under HKEY_LOCAL_MACHINE."""
        return win32.registry_values(key)

    def registry_subkeys(self, key: str) -> list[str]:
        return win32.registry_subkeys(key)

    def file_version(self, path: Path) -> tuple[int, int] | None:
        """The major and minor version of a Windows library."""
        return win32.file_version(str(path))

    def present_devices(self, class_guid: str) -> list[str]:
        """The instance ids of the Windows devices of one class that are plugged in now."""
        return win32.present_devices(class_guid)

    def counters(self, path: str) -> dict[str, float]:
        """A Windows performance counter by instance. A rate is known from the second call on."""
        return win32.counters(path)

    def nvml(self) -> Any:
        """NVIDIA's management library, ready for use, or None."""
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
        """Raises OSError."""
        ctypes.CDLL(str(path.absolute()))


def _abandon(process: subprocess.Popen[bytes]) -> None:
    """End a tool with its children. One that is stuck in the driver cannot be waited for."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate(timeout=0.2)
