"""Reads rocm-smi's JSON. Every value is a string, and the keys' case varies by version."""

import re
from typing import Any

from impasto_backends.detectors import values
from impasto_backends.gpu import Gpu, GpuReading
from impasto_backends.host import Host

_ARGUMENTS = (
    "--showid --showproductname --showbus --showdriverversion --showmeminfo vram --showuse "
    "--showtemp --showpower --showmaxpower --showfan --showclocks --json"
)


def find(host: Host) -> list[Gpu]:
    return [gpu for gpu, _ in read(host)]


def read(host: Host) -> list[tuple[Gpu, GpuReading]]:
    return parse(host.run("rocm-smi", *_ARGUMENTS.split()) or "")


def parse(text: str) -> list[tuple[Gpu, GpuReading]]:
    document = values.json_in(text)
    if not isinstance(document, dict):
        return []
    sections = {
        title: {key.lower(): value for key, value in section.items()}
        for title, section in document.items()
        if isinstance(section, dict)
    }
    driver = values.words(sections.get("system", {}).get("driver version"))
    cards = [section for title, section in sections.items() if re.fullmatch(r"card\d+", title)]
    return [(_gpu(card, driver), _reading(card)) for card in cards]


def _gpu(card: dict[str, Any], driver: str | None) -> Gpu:
    # Older versions, which have a "GPU ID", put the subsystem's id in "Card model".
    device_id = card.get("device id") or card.get("gpu id") or card.get("card model")
    return Gpu(
        vendor="amd",
        name=values.words(card.get("card series")) or values.words(card.get("device name")),
        arch=values.gfx(card.get("gfx version")),
        memory_mib=values.whole(card.get("vram total memory (b)"), values.MIB) or None,
        pci_address=values.pci_address(card.get("pci bus")),
        device_id=values.hex_id(device_id),
        driver=driver,
    )


def _reading(card: dict[str, Any]) -> GpuReading:
    def number(*keys: str) -> float | None:
        return values.first_number(map(card.get, keys))

    return GpuReading(
        load_percent=number("gpu use (%)"),
        memory_used_mib=values.whole(card.get("vram total used memory (b)"), values.MIB),
        memory_total_mib=values.whole(card.get("vram total memory (b)"), values.MIB) or None,
        temperature_c=number("temperature (sensor edge) (c)", "temperature (sensor junction) (c)"),
        power_w=number(
            "average graphics package power (w)", "current socket graphics package power (w)"
        ),
        power_limit_w=number("max graphics package power (w)") or None,
        fan_percent=number("fan speed (%)"),
        clock_mhz=number("sclk clock speed:"),
    )
