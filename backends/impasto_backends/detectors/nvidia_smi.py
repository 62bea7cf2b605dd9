"""Reads nvidia-smi's CSV by column name. Its banner changes between drivers, and is not used."""

import re
from dataclasses import replace

from impasto_backends.detectors import values
from impasto_backends.gpu import Gpu, GpuReading
from impasto_backends.host import Host

_IDENTITY = "index,uuid,name,pci.bus_id,memory.total"
_LIVE = (
    "utilization.gpu,memory.used,temperature.gpu,power.draw,power.limit,fan.speed,"
    "clocks.current.graphics"
)
# A driver refuses the whole query for one field that is too new or too old for it.
_DRIVER_FIELDS = ("driver_version,compute_cap", "compute_cap", "driver_version")
_WSL_TOOL = "/usr/lib/wsl/lib/nvidia-smi"


def find(host: Host) -> list[Gpu]:
    answers = (_query(host, fields) for fields in _DRIVER_FIELDS)
    gpus = [gpu for gpu, _ in next(filter(None, answers), [])]
    if all(gpu.driver for gpu in gpus):
        return gpus
    driver = versions(host)["driver"]
    return [replace(gpu, driver=driver) for gpu in gpus]


def versions(host: Host) -> dict[str, str | None]:
    return parse_versions(host.run(_tool(host), "--version") or "")


def parse_versions(text: str) -> dict[str, str | None]:
    """Parse `--version`. From driver 610 on, the old labels hold prose instead of versions."""
    lines = {label.lower(): value for label, value in values.labelled_lines(text).items()}
    return {
        "driver": _version(lines, "kmd version", "driver version"),
        "cuda": _version(lines, "cuda umd version", "cuda version"),
    }


def read(host: Host) -> list[tuple[Gpu, GpuReading]]:
    return _query(host, _LIVE)


def parse(text: str) -> list[tuple[Gpu, GpuReading]]:
    # nvidia-smi never quotes a field, so splitting at commas is enough.
    table = [line.split(",") for line in text.splitlines() if "," in line]
    columns = [title.partition("[")[0].strip() for title in table[0]] if table else []
    if "name" not in columns:
        return []
    rows = [dict(zip(columns, row, strict=True)) for row in table[1:] if len(row) == len(columns)]
    return [(_gpu(row, position), _reading(row)) for position, row in enumerate(rows)]


def _tool(host: Host) -> str:
    return _WSL_TOOL if host.is_wsl() and not host.which("nvidia-smi") else "nvidia-smi"


def _query(host: Host, fields: str) -> list[tuple[Gpu, GpuReading]]:
    return parse(host.run(_tool(host), f"--query-gpu={_IDENTITY},{fields}", "--format=csv") or "")


def _version(fields: dict[str, str], *keys: str) -> str | None:
    found = (values.words(fields.get(key)) or "" for key in keys)
    return next((version for version in found if version[:1].isdigit()), None)


def _gpu(row: dict[str, str], position: int) -> Gpu:
    capability = re.fullmatch(r"([0-9]{1,2})\.([0-9])", row.get("compute_cap", "").strip())
    memory_mib = values.whole(row.get("memory.total")) or None
    index = values.whole(row.get("index"))
    return Gpu(
        vendor="nvidia",
        name=values.words(row["name"]),
        arch=f"sm_{capability[1]}{capability[2]}" if capability else None,
        memory_mib=memory_mib,
        # No memory size may mean an iGPU, or only that the driver withholds the size.
        integrated=False if memory_mib else None,
        ordinal=position if index is None else index,
        uuid=values.words(row.get("uuid")),
        pci_address=values.pci_address(row.get("pci.bus_id")),
        driver=_version(row, "kmd_version", "driver_version"),
    )


def _reading(row: dict[str, str]) -> GpuReading:
    return GpuReading(
        load_percent=values.number(row.get("utilization.gpu")),
        memory_used_mib=values.whole(row.get("memory.used")),
        memory_total_mib=values.whole(row.get("memory.total")),
        temperature_c=values.number(row.get("temperature.gpu")),
        power_w=values.number(row.get("power.draw")),
        power_limit_w=values.number(row.get("power.limit")),
        fan_percent=values.number(row.get("fan.speed")),
        clock_mhz=values.number(row.get("clocks.current.graphics")),
    )
