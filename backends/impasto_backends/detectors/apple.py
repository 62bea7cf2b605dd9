"""Finds Apple silicon's GPU, which is part of the processor and shares its memory."""

from impasto_backends.detectors import values
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host

_SYSCTL = "/usr/sbin/sysctl"


def find(host: Host) -> list[Gpu]:
    if host.system != "macos" or not host.is_arm():
        return []
    name = values.words(host.run(_SYSCTL, "-n", "machdep.cpu.brand_string"))
    memory_mib = values.whole(host.run(_SYSCTL, "-n", "hw.memsize"), values.MIB)
    return [Gpu(vendor="apple", name=name, memory_mib=memory_mib, integrated=True)]
