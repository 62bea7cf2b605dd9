"""Reads the HIP runtime's list of devices, from hipInfo or from a HIP library on Windows."""

import re
from pathlib import Path

from impasto_backends.detectors import values
from impasto_backends.gpu import Gpu
from impasto_backends.host import TOOL_TIMEOUT_S, Host

_DRIVER_LIBRARIES = ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll")
_QUERY_SCRIPT = Path(__file__).with_name("hip_query.py")
# SDK 6.2 has printed 0.16 GB for a card with 16.
_LEAST_CREDIBLE_GIB = 0.25


def find(host: Host) -> list[Gpu]:
    return parse(host.run("hipInfo") or "") or _ask_driver(host)


def parse(text: str) -> list[Gpu]:
    parts = re.split(r"^device#[ \t]+(\d{1,4})[ \t\r]*$", text, flags=re.MULTILINE)
    devices = zip(parts[1::2], map(values.labelled_lines, parts[2::2]), strict=True)
    return [_gpu(device, int(ordinal)) for ordinal, device in devices if "Name" in device]


def ask(host: Host, libraries: list[Path], timeout_s: float = TOOL_TIMEOUT_S) -> list[Gpu]:
    """List the devices of the last library, which a child process loads after the others."""
    if not libraries:
        return []
    command = [*host.script_command(_QUERY_SCRIPT), *map(str, libraries)]
    return parse(host.run(*command, timeout_s=timeout_s) or "")


def _ask_driver(host: Host) -> list[Gpu]:
    if host.system != "windows":
        return []
    libraries = filter(host.exists, (host.system_folder() / name for name in _DRIVER_LIBRARIES))
    # The newest may list nothing where an older one lists the card.
    return next(filter(None, (ask(host, [library]) for library in libraries)), [])


def _gpu(device: dict[str, str], ordinal: int) -> Gpu:
    gib = values.number(device.get("totalGlobalMem")) or 0
    integrated = values.whole(device.get("isIntegrated"))
    domain, bus, slot = (values.whole(device.get(f"pci{k}ID")) for k in ("Domain", "Bus", "Device"))
    address = values.pci_address_of(domain or 0, bus << 8 | (slot or 0) << 3) if bus else None
    return Gpu(
        vendor="amd",
        name=values.words(device["Name"]),
        arch=values.gfx(device.get("gcnArchName")),
        memory_mib=int(gib * 1024) if gib >= _LEAST_CREDIBLE_GIB else None,
        integrated=None if integrated is None else bool(integrated),
        ordinal=ordinal,
        pci_address=address or _address(device.get("pciAddress")),
    )


def _address(text: str | None) -> str | None:
    """Parse a PCI address. Bus 0 is what a runtime says when it does not know."""
    address = values.pci_address(text)
    return None if address is None or ":00:" in address else address
