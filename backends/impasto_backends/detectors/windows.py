"""Reads Windows' own records of its display adapters. WMI is slower, and stops at 4 GiB."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from impasto_backends.detectors import values
from impasto_backends.gpu import PCI_VENDORS, Gpu, GpuReading
from impasto_backends.host import Host

DISPLAY_CLASS = "{4d36e968-e325-11ce-bfc1-08002be10318}"
CLASSES = r"SYSTEM\CurrentControlSet\Control\Class"
DEVICES = r"SYSTEM\CurrentControlSet\Enum"
DIRECTX = r"SOFTWARE\Microsoft\DirectX"
MEMORY_COUNTER = r"\GPU Adapter Memory(*)\Dedicated Usage"
SHARED_COUNTER = r"\GPU Adapter Memory(*)\Shared Usage"
PROCESS_SHARED_COUNTER = r"\GPU Process Memory(*)\Shared Usage"
LOAD_COUNTER = r"\GPU Engine(*)\Utilization Percentage"
_ARC_CARD = re.compile(r"\b[AB]\d{2,3}M?\b")


def find(host: Host) -> list[Gpu]:
    found = (_gpu(hardware_id, driver) for hardware_id, driver in _adapters(host))
    gpus = [gpu for gpu in found if gpu is not None]
    # Intel's runtime counts by PCI address, where the processor's own graphics come first.
    intel = [index for index, gpu in enumerate(gpus) if gpu.vendor == "intel"]
    for ordinal, index in enumerate(sorted(intel, key=lambda i: not gpus[i].integrated)):
        gpus[index] = replace(gpus[index], ordinal=ordinal)
    return gpus


def read(host: Host, gpus: list[Gpu]) -> list[GpuReading]:
    """Read load and memory as Task Manager shows them. Windows has no counters for the rest."""
    memory, load = host.counters(MEMORY_COUNTER), host.counters(LOAD_COUNTER)
    readings = []
    for gpu in gpus:
        luid = _live_luid(host, gpu, memory)
        if luid is None:
            readings.append(GpuReading(memory_total_mib=gpu.memory_mib))
            continue
        # An iGPU's total memory includes shared RAM, so its usage must too.
        pools = [memory, host.counters(SHARED_COUNTER)] if gpu.integrated else [memory]
        readings.append(
            GpuReading(
                load_percent=_busiest_engine(load, luid),
                memory_used_mib=sum(_sum_mib(pool, luid) or 0 for pool in pools),
                memory_total_mib=gpu.memory_mib,
            )
        )
    return readings


def dedicated_in_use_mib(host: Host, gpu: Gpu) -> int | None:
    """Return the VRAM in use by all programs, which AMD's runtime on Windows does not count."""
    memory = host.counters(MEMORY_COUNTER)
    luid = _live_luid(host, gpu, memory)
    return None if luid is None else _sum_mib(memory, luid)


def shared_by_process_mib(host: Host, pid: int) -> int | None:
    """Return a process's shared GPU memory: pinned RAM, plus what spilled out of VRAM."""
    # An instance is named like pid_812_luid_0x0_0xE0F1_phys_0.
    return _sum_mib(host.counters(PROCESS_SHARED_COUNTER), f"pid_{pid}_")


def _live_luid(host: Host, gpu: Gpu, memory: dict[str, float]) -> str | None:
    adapters = [host.registry_values(rf"{DIRECTX}\{key}") for key in host.registry_subkeys(DIRECTX)]
    luids = {_luid(adapter) for adapter in adapters if _is_model_of(adapter, gpu)}
    live = [luid for luid in luids if any(luid in name.lower() for name in memory)]
    # Two cards of one model cannot be told apart here, and a guess would be worse than nothing.
    return live[0] if len(live) == 1 else None


def _sum_mib(counter: dict[str, float], part: str) -> int | None:
    """Add up the instances that have `part` in their name. Return None if there is none."""
    found = [value for name, value in counter.items() if part in name.lower()]
    return int(sum(found) // values.MIB) if found else None


def _adapters(host: Host) -> list[tuple[str, dict[str, Any]]]:
    """List each adapter's hardware id, with its driver's registry values."""
    present = host.present_devices(DISPLAY_CLASS)
    if present:
        keys = [host.registry_values(rf"{DEVICES}\{id_}").get("Driver") for id_ in present]
        drivers = [host.registry_values(rf"{CLASSES}\{key}") if key else {} for key in keys]
        return list(zip(present, drivers, strict=True))
    # The driver keys are only a fallback, since they also list cards that were removed.
    display = rf"{CLASSES}\{DISPLAY_CLASS}"
    drivers = [host.registry_values(rf"{display}\{key}") for key in host.registry_subkeys(display)]
    return [(str(driver.get("MatchingDeviceId")), driver) for driver in drivers]


def _gpu(hardware_id: str, driver: dict[str, Any]) -> Gpu | None:
    """Describe an adapter. Return None for remote and virtual ones."""
    ids = re.match(r"PCI\\VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4})", hardware_id.upper())
    if ids is None or int(ids[1], 16) not in PCI_VENDORS:
        return None
    gpu = Gpu(vendor=PCI_VENDORS[int(ids[1], 16)], device_id=int(ids[2], 16))
    if str(driver.get("ProviderName")).startswith("Microsoft"):
        # The Basic Display Adapter: the card is there, and its driver is not.
        return gpu
    memory = driver.get("HardwareInformation.qwMemorySize")
    if isinstance(memory, bytes):
        memory = int.from_bytes(memory[:8], "little")
    name = values.words(driver.get("DriverDesc"))
    return replace(
        gpu,
        name=name,
        memory_mib=values.whole(memory, values.MIB) or None,
        integrated=not _ARC_CARD.search(name) if name and gpu.vendor == "intel" else None,
        # For NVIDIA, DriverVersion is Windows' numbering and not the driver's release number.
        driver=None if gpu.vendor == "nvidia" else values.words(driver.get("DriverVersion")),
    )


def _is_model_of(adapter: dict[str, Any], gpu: Gpu) -> bool:
    vendor = PCI_VENDORS.get(values.whole(adapter.get("VendorId")) or 0)
    same_model = vendor == gpu.vendor and adapter.get("DeviceId") == gpu.device_id
    return same_model and isinstance(adapter.get("AdapterLuid"), int)


def _luid(adapter: dict[str, Any]) -> str:
    high, low = divmod(adapter["AdapterLuid"], 2**32)
    return f"luid_0x{high:08x}_0x{low:08x}"


def _busiest_engine(load: dict[str, float], luid: str) -> float | None:
    """Return the load of the adapter's busiest engine, summed over all processes."""
    engines: dict[str, float] = defaultdict(float)
    for name, percent in load.items():
        _, found, engine = name.lower().partition(luid)
        if found:
            engines[engine] += percent
    return min(max(engines.values()), 100.0) if engines else None
