"""A GPU, and what it is doing now. Whatever is unknown is None, never 0."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Literal, TypeVar

Vendor = Literal["nvidia", "amd", "intel", "apple"]

VENDOR_NAMES: dict[Vendor, str] = {
    "nvidia": "NVIDIA",
    "amd": "AMD",
    "intel": "Intel",
    "apple": "Apple",
}
PCI_VENDORS: dict[int, Vendor] = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel"}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    vendor: Vendor
    name: str | None = None
    # As in "gfx1100" or "sm_89".
    arch: str | None = None
    memory_mib: int | None = None
    integrated: bool | None = None
    # The engine selects a GPU by its UUID if known, and else by its ordinal in the runtime.
    ordinal: int | None = None
    uuid: str | None = None
    # As in "0000:03:00.0".
    pci_address: str | None = None
    device_id: int | None = None
    driver: str | None = None
    compute_units: int | None = None
    # Linux: the N of /dev/dri/renderDN.
    render_node: int | None = None

    @property
    def label(self) -> str:
        """The name to show, with a fallback if no tool reported one."""
        unnamed = f"{VENDOR_NAMES[self.vendor]} GPU"
        return self.name or (f"{unnamed} ({self.arch})" if self.arch else unnamed)

    @property
    def capability(self) -> tuple[int, int] | None:
        """NVIDIA's compute capability."""
        found = re.fullmatch(r"sm_(\d+)(\d)", self.arch or "")
        return (int(found[1]), int(found[2])) if found else None


@dataclass(frozen=True, kw_only=True)
class GpuReading:
    load_percent: float | None = None
    memory_used_mib: int | None = None
    memory_total_mib: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    fan_percent: float | None = None
    clock_mhz: float | None = None


Record = TypeVar("Record", Gpu, GpuReading)


def fill_gaps(record: Record, other: Record) -> Record:
    """Return `record` with its None fields filled from `other`."""
    known = {key: value for key, value in asdict(record).items() if value is not None}
    return replace(other, **known)
