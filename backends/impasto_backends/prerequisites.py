"""Checks what every PyTorch build needs from Windows, before anything is downloaded."""

from impasto_backends.host import Host
from impasto_system.errors import ImpastoError

CODE_INTEGRITY = r"SYSTEM\CurrentControlSet\Control\CI\Policy"
# From torch 2.9 on, c10.dll crashes in an older msvcp140.dll as it loads.
_OLDEST_RUNTIME = (14, 40)
# Smart App Control's state: 0 is off, 1 is enforcing, and 2 is evaluation mode.
_ENFORCING = 1

RUNTIME_PAGE = "https://aka.ms/vs/17/release/vc_redist.x64.exe"
NO_RUNTIME = "Microsoft's Visual C++ runtime, which PyTorch needs, is not installed."
INSTALL_RUNTIME = f"Install Microsoft's Visual C++ runtime from {RUNTIME_PAGE} and try again."
TURN_OFF_APP_CONTROL = (
    "turn Smart App Control off in Windows Security, under App & browser control. "
    "Windows may not let you turn it on again without reinstalling."
)


class WindowsProblem(ImpastoError):
    """Windows itself keeps PyTorch from loading, so that another backend would fare no better."""


def runtime_problems(host: Host) -> list[WindowsProblem]:
    """Check for msvcp140.dll, the one part of the C++ runtime that Python does not bring."""
    if host.system != "windows" or not host.exists(host.system_folder()):
        return []
    library = host.system_folder() / "msvcp140.dll"
    if not host.exists(library):
        return [WindowsProblem(NO_RUNTIME, INSTALL_RUNTIME)]
    version = host.file_version(library)
    if version is None or version >= _OLDEST_RUNTIME:
        return []
    found, needed = (".".join(map(str, each)) for each in (version, _OLDEST_RUNTIME))
    cause = f"Microsoft's Visual C++ runtime is version {found}, and PyTorch needs {needed}."
    return [WindowsProblem(cause, INSTALL_RUNTIME)]


def app_control_warnings(host: Host) -> list[WindowsProblem]:
    """Warn of Smart App Control. It blocks files by reputation, so PyTorch may still load."""
    state = host.registry_values(CODE_INTEGRITY).get("VerifiedAndReputablePolicyState")
    if host.system != "windows" or state != _ENFORCING:
        return []
    cause = "Smart App Control is on, and may block PyTorch's libraries after their download."
    return [WindowsProblem(cause, f"If it does, {TURN_OFF_APP_CONTROL}")]
