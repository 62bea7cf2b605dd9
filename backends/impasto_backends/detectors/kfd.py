"""Reads Linux's amdgpu driver through sysfs, which needs no ROCm and ignores gfx overrides."""

from dataclasses import replace
from pathlib import Path

from impasto_backends.amd import arch_name
from impasto_backends.detectors import values
from impasto_backends.gpu import PCI_VENDORS, Gpu, GpuReading
from impasto_backends.host import Host

NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def find(host: Host) -> list[Gpu]:
    nodes = [node for node in host.list_folder(NODES) if node.name.isdecimal()]
    gpus: list[Gpu] = []
    for node in sorted(nodes, key=lambda node: int(node.name)):
        gpu = parse(host.read_text(node / "properties") or "")
        if gpu is None:
            continue
        bank = _properties(host.read_text(node / "mem_banks/0/properties") or "")
        device = _device_folder(gpu)
        memory_mib = (
            gpu.memory_mib
            or values.whole(bank.get("size_in_bytes"), values.MIB)
            or read(host, gpu).memory_total_mib
        )
        name = values.words(host.read_text(device / "product_name")) if device else None
        gpus.append(replace(gpu, name=name, memory_mib=memory_mib, ordinal=len(gpus)))
    return [replace(gpu, driver=_driver_version(host)) for gpu in gpus]


def parse(text: str) -> Gpu | None:
    """Parse a node's properties. Return None if the node is not a GPU."""
    node = _properties(text)
    if PCI_VENDORS.get(node.get("vendor_id", 0)) != "amd" or not node.get("simd_count"):
        return None
    target, per_unit = node.get("gfx_target_version", 0), node.get("simd_per_cu")
    major, minor, step = target // 10000, target // 100 % 100, target % 100
    return Gpu(
        vendor="amd",
        arch=arch_name(major, minor, step) if 0 < major < 100 and max(minor, step) < 16 else None,
        memory_mib=node.get("local_mem_size", 0) // values.MIB or None,
        pci_address=values.pci_address_of(node.get("domain", 0), node.get("location_id", 0)),
        device_id=node.get("device_id"),
        compute_units=node["simd_count"] // per_unit if per_unit else None,
        render_node=node.get("drm_render_minor") or None,
    )


def carve_out_mib(host: Host, gpu: Gpu) -> int | None:
    """Return the RAM that the firmware reserves as an iGPU's VRAM."""
    device = _device_folder(gpu)
    size = host.read_text(device / "mem_info_vram_total") if device else None
    return values.whole(size, values.MIB)


def read(host: Host, gpu: Gpu) -> GpuReading:
    device = _device_folder(gpu)
    if device is None:
        return GpuReading()
    sensors = next(iter(host.list_folder(device / "hwmon")), device)

    def sensor(*names: str, per: float) -> float | None:
        value = values.first_number(host.read_text(sensors / name) for name in names)
        return None if value is None else value / per

    def memory(name: str) -> int | None:
        return values.whole(host.read_text(device / name), values.MIB)

    # An iGPU computes in shared RAM (GTT) when that is larger than its reserved VRAM.
    shares = (memory("mem_info_gtt_total") or 0) > (memory("mem_info_vram_total") or 0)
    pool = "gtt" if gpu.integrated and shares else "vram"
    return GpuReading(
        load_percent=values.number(host.read_text(device / "gpu_busy_percent")),
        memory_used_mib=memory(f"mem_info_{pool}_used"),
        memory_total_mib=memory(f"mem_info_{pool}_total") or None,
        temperature_c=sensor("temp1_input", "temp2_input", per=1e3),
        power_w=sensor("power1_average", "power1_input", per=1e6),
        power_limit_w=sensor("power1_cap", per=1e6) or None,
        fan_percent=sensor("pwm1", per=255 / 100),
        clock_mhz=sensor("freq1_input", per=1e6),
    )


def _driver_version(host: Host) -> str | None:
    """Return the version of AMD's packaged driver, or else the kernel's."""
    own = host.read_text(Path("/sys/module/amdgpu/version"))
    return values.words(own or host.read_text(Path("/proc/sys/kernel/osrelease")))


def _properties(text: str) -> dict[str, int]:
    lines = (line.split() for line in text.splitlines())
    numbers = ((line[0], values.whole(line[1])) for line in lines if len(line) == 2)
    return {name: number for name, number in numbers if number is not None}


def _device_folder(gpu: Gpu) -> Path | None:
    if gpu.render_node is None:
        return None
    return Path(f"/sys/class/drm/renderD{gpu.render_node}/device")
