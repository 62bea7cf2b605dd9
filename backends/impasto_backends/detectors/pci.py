"""Reads Linux's PCI bus, which shows a card even when it has no driver."""

from pathlib import Path

from impasto_backends.detectors import values
from impasto_backends.gpu import PCI_VENDORS, Gpu
from impasto_backends.host import Host

DEVICES = Path("/sys/bus/pci/devices")
_DISPLAY_CLASS = "0x03"


def find(host: Host) -> list[Gpu]:
    gpus: list[Gpu] = []
    for device in host.list_folder(DEVICES):
        if not (host.read_text(device / "class") or "").startswith(_DISPLAY_CLASS):
            continue
        vendor = PCI_VENDORS.get(values.hex_id(host.read_text(device / "vendor")) or 0)
        if vendor is None:
            continue
        address = values.pci_address(device.name)
        is_intel = vendor == "intel"
        gpus.append(
            Gpu(
                vendor=vendor,
                pci_address=address,
                device_id=values.hex_id(host.read_text(device / "device")),
                # Intel's iGPU is always at this address, and its runtime orders GPUs by address.
                integrated=address == "0000:00:02.0" if is_intel else None,
                ordinal=sum(gpu.vendor == "intel" for gpu in gpus) if is_intel else None,
            )
        )
    return gpus
