"""Live readings of the GPUs, RAM and CPU, cheap enough to take every second."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from impasto_backends.detection import find_gpus, match_gpus
from impasto_backends.detectors import amd_smi, kfd, nvidia_smi, rocm_smi, windows
from impasto_backends.detectors.values import MIB
from impasto_backends.gpu import Gpu, GpuReading, fill_gaps
from impasto_backends.host import Host

# Load is measured between two readings; over less time than this it is noise.
_SHORTEST_CPU_INTERVAL_S = 0.1


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    # In the order of `Monitor.gpus`.
    gpus: tuple[GpuReading, ...]
    ram_used_mib: int
    ram_total_mib: int
    cpu_percent: float | None


class Monitor:
    """Takes readings; create it once. It runs a vendor's tool only if nothing cheaper answers."""

    def __init__(self, host: Host | None = None, gpus: Sequence[Gpu] | None = None) -> None:
        self._host = host or Host()
        self._cpu_mark = time.monotonic(), psutil.cpu_times()
        self.gpus = find_gpus(self._host) if gpus is None else list(gpus)
        # A driver that hangs nvidia-smi would hang this process inside its library.
        responds = "nvidia-smi" not in self._host.unresponsive
        has_uuids = any(gpu.vendor == "nvidia" and gpu.uuid for gpu in self.gpus)
        self._nvml = self._host.nvml() if has_uuids and responds else None

    def read(self) -> Snapshot:
        readings = [self._read_directly(gpu) for gpu in self.gpus]
        tools = (("nvidia", nvidia_smi.read), ("amd", amd_smi.read), ("amd", rocm_smi.read))
        for vendor, read_tool in tools:
            pairs = zip(self.gpus, readings, strict=True)
            if any(gpu.vendor == vendor and _is_blank(reading) for gpu, reading in pairs):
                answers = read_tool(self._host)
                for known, seen in match_gpus(self.gpus, [gpu for gpu, _ in answers]).items():
                    readings[known] = fill_gaps(readings[known], answers[seen][1])
        if self._host.system == "windows" and any(gpu.vendor != "nvidia" for gpu in self.gpus):
            readings = list(map(fill_gaps, readings, windows.read(self._host, self.gpus)))
        ram = psutil.virtual_memory()
        return Snapshot(
            gpus=tuple(readings),
            ram_used_mib=(ram.total - ram.available) // MIB,
            ram_total_mib=ram.total // MIB,
            cpu_percent=self._cpu_percent(),
        )

    def _read_directly(self, gpu: Gpu) -> GpuReading:
        if gpu.vendor == "nvidia" and gpu.uuid and self._nvml is not None:
            return _read_nvml(self._nvml, gpu.uuid)
        return kfd.read(self._host, gpu)

    def _cpu_percent(self) -> float | None:
        # psutil.cpu_percent keeps its baseline per thread, and returns 0 on a new thread.
        then, before = self._cpu_mark
        if time.monotonic() - then < _SHORTEST_CPU_INTERVAL_S:
            return None
        now = psutil.cpu_times()
        self._cpu_mark = time.monotonic(), now

        def spent(*states: str) -> float:
            return sum(getattr(now, s, 0.0) - getattr(before, s, 0.0) for s in states)

        busy, idle = spent("user", "nice", "system"), spent("idle", "iowait")
        return round(100 * busy / (busy + idle), 1) if busy + idle > 0 else None


def _is_blank(reading: GpuReading) -> bool:
    return reading.memory_used_mib is None and reading.load_percent is None


def _read_nvml(nvml: Any, uuid: str) -> GpuReading:
    def ask(question: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return question(*arguments)
        except nvml.NVMLError:
            return None

    def watts(question: Callable[..., Any]) -> float | None:
        milliwatts = ask(question, device)
        return None if milliwatts is None else float(milliwatts / 1000)

    device = ask(nvml.nvmlDeviceGetHandleByUUID, uuid)
    if device is None:
        return GpuReading()
    # Version 1 of this call counts driver-reserved memory as used; nvidia-smi does not.
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, device, nvml.nvmlMemory_v2) or ask(
        nvml.nvmlDeviceGetMemoryInfo, device
    )
    load = ask(nvml.nvmlDeviceGetUtilizationRates, device)
    return GpuReading(
        load_percent=None if load is None else load.gpu,
        memory_used_mib=None if memory is None else memory.used // MIB,
        memory_total_mib=None if memory is None else memory.total // MIB,
        temperature_c=ask(nvml.nvmlDeviceGetTemperature, device, nvml.NVML_TEMPERATURE_GPU),
        power_w=watts(nvml.nvmlDeviceGetPowerUsage),
        power_limit_w=watts(nvml.nvmlDeviceGetEnforcedPowerLimit),
        fan_percent=ask(nvml.nvmlDeviceGetFanSpeed, device),
        clock_mhz=ask(nvml.nvmlDeviceGetClockInfo, device, nvml.NVML_CLOCK_GRAPHICS),
    )
