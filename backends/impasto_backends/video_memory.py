"""Windows' own figures for GPU memory. AMD's runtime there does not count other programs."""

from impasto_backends.detectors import windows
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host


def dedicated_in_use_mib(gpu: Gpu, host: Host | None = None) -> int | None:
    """Of the GPU's own memory, by all programs, the caller included. None where unknown."""
    host = host or Host()
    return windows.dedicated_in_use_mib(host, gpu) if host.system == "windows" else None


def shared_in_use_mib(pid: int, host: Host | None = None) -> int | None:
    """The RAM that a process has as GPU memory: what it pinned, and what spilled."""
    host = host or Host()
    return windows.shared_by_process_mib(host, pid) if host.system == "windows" else None
