"""Reads amd-smi's JSON, from `static` and from `metric`."""

from dataclasses import replace
from typing import Any

from impasto_backends.detectors import values
from impasto_backends.gpu import Gpu, GpuReading
from impasto_backends.host import Host


def find(host: Host) -> list[Gpu]:
    return [gpu for gpu, _ in _query(host, "static")]


def read(host: Host) -> list[tuple[Gpu, GpuReading]]:
    # Only `static` says which GPU is which, and knows the power limit.
    static, metric = _query(host, "static"), _query(host, "metric")
    if len(static) != len(metric):
        return metric
    return [
        (gpu, replace(reading, power_limit_w=fixed.power_limit_w))
        for (gpu, fixed), (_, reading) in zip(static, metric, strict=True)
    ]


def parse(text: str) -> list[tuple[Gpu, GpuReading]]:
    document = values.json_in(text)
    cards = document.get("gpu_data") if isinstance(document, dict) else document
    if not isinstance(cards, list):
        return []
    return [(_gpu(card), _reading(card)) for card in cards if _at(card, "gpu") is not None]


def _query(host: Host, command: str) -> list[tuple[Gpu, GpuReading]]:
    # The amd-smi in the Windows driver can trigger an administrator (UAC) prompt.
    if host.system == "windows":
        return []
    return parse(host.run("amd-smi", command, "--json") or "")


def _at(node: Any, path: str) -> Any:
    """Follow a dotted path, any section of which may be absent or "N/A"."""
    for key in path.split("."):
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _number(card: Any, *paths: str) -> float | None:
    return values.first_number(_at(card, path) for path in paths)


def _memory_mib(card: Any) -> int | None:
    return values.whole(_number(card, "vram.size", "mem_usage.total_vram")) or None


def _gpu(card: Any) -> Gpu:
    return Gpu(
        vendor="amd",
        name=values.words(_at(card, "asic.market_name")),
        arch=values.gfx(_at(card, "asic.target_graphics_version")),
        memory_mib=_memory_mib(card),
        pci_address=values.pci_address(_at(card, "bus.bdf")),
        device_id=values.hex_id(_at(card, "asic.device_id")),
        driver=values.words(_at(card, "driver.version")),
    )


def _reading(card: Any) -> GpuReading:
    return GpuReading(
        load_percent=_number(card, "usage.gfx_activity"),
        memory_used_mib=values.whole(_at(card, "mem_usage.used_vram")),
        memory_total_mib=_memory_mib(card),
        temperature_c=_number(card, "temperature.edge", "temperature.hotspot"),
        power_w=_number(card, "power.socket_power", "power.apu_average_socket_power"),
        power_limit_w=_number(card, "limit.socket_power", "limit.max_power") or None,
        fan_percent=_number(card, "fan.usage"),
        clock_mhz=_number(card, "clock.gfx_0.clk"),
    )
