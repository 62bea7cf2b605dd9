"""Reads rocminfo's list of agents."""

import re

from impasto_backends.detectors import values
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host


def find(host: Host) -> list[Gpu]:
    return parse(host.run("rocminfo") or "")


def parse(text: str) -> list[Gpu]:
    blocks = re.split(r"^Agent \d+[ \t\r]*$", text, flags=re.MULTILINE)[1:]
    agents = [values.labelled_lines(block) for block in blocks]
    gpus = [agent for agent in agents if agent.get("Device Type") == "GPU"]
    return [_gpu(agent, ordinal) for ordinal, agent in enumerate(gpus)]


def _gpu(agent: dict[str, str], ordinal: int) -> Gpu:
    location = values.whole(agent.get("BDFID"))
    return Gpu(
        vendor="amd",
        name=values.words(agent.get("Marketing Name")),
        arch=values.gfx(agent.get("Name")),
        # The first pool is the card's own memory, in KiB.
        memory_mib=values.whole(agent.get("Size"), 1024) or None,
        integrated=True if "APU" in agent.get("Memory Properties", "") else None,
        ordinal=ordinal,
        pci_address=values.pci_address_of(0, location) if location else None,
        device_id=values.hex_id(agent.get("Chip ID")),
        compute_units=values.whole(agent.get("Compute Unit")),
    )
