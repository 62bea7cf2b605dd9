"""A run on several GPUs has a process for each, called a rank. Rank 0 leads."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel

from impasto.settings.overrides import BadSetting
from impasto.settings.schema import DeviceSettings
from impasto_installers.engines import Engine
from impasto_installers.machine import Machine
from impasto_system.actions import action
from impasto_system.errors import Refused

EngineFinder = Callable[[str | None, int | None], Engine]
_LIST_GPUS = action("list the GPUs", "doctor")


class Rank(BaseModel):
    number: int
    count: int
    # LOCAL_RANK and LOCAL_WORLD_SIZE, in torchrun's terms.
    local_number: int
    local_count: int
    backend: str
    gpu: int | None
    device_key: str
    device_name: str
    under_torchrun: bool = False

    def __str__(self) -> str:
        return f"Rank {self.number} ({self.device_name if self.gpu is None else f'GPU {self.gpu}'})"


@dataclass(frozen=True)
class Torchrun:
    """What torchrun tells each process that it starts."""

    number: int
    count: int
    local_number: int
    local_count: int

    @classmethod
    def here(cls) -> Self | None:
        """Read torchrun's environment variables. Return None if absent, or for one process."""
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        if not all(name in os.environ for name in (*names, "TORCHELASTIC_RUN_ID")):
            return None
        found = cls(*(int(os.environ[name]) for name in names))
        return found if found.count > 1 else None


def find_ranks(device: DeviceSettings, find: EngineFinder) -> tuple[Engine, tuple[Rank, ...]]:
    """Return the engine, and the ranks that it is to start: none for a run on one GPU."""
    torchrun = Torchrun.here()
    if torchrun is None and device.count == 1:
        return find(device.backend, device.first_gpu), ()
    if sys.platform == "win32":
        raise BadSetting(
            "device.gpus",
            "PyTorch for Windows cannot join several GPUs in one run.",
            "Name one GPU, and queue another run on the other.",
        )
    if torchrun:
        gpus = [_gpu_for(torchrun, device)]
        places = [torchrun]
    else:
        gpus = list(device.gpus or ())
        places = [Torchrun(n, len(gpus), n, len(gpus)) for n in range(len(gpus))]
    # On the CPU, the GPU numbers only say how many ranks there are.
    engines = [find(device.backend, None if device.backend == "cpu" else gpu) for gpu in gpus]
    if len(backends := dict.fromkeys(engine.backend for engine in engines)) > 1:
        raise BadSetting(
            "device.gpus",
            f"These GPUs need different backends: {' and '.join(backends)}.",
            "Name GPUs of one maker.",
            _LIST_GPUS,
        )
    return engines[0], tuple(
        Rank(
            **vars(place),
            backend=engine.backend,
            gpu=engine.gpu,
            device_key=engine.device_key,
            device_name=engine.device_name,
            under_torchrun=torchrun is not None,
        )
        for place, engine in zip(places, engines, strict=True)
    )


@dataclass(frozen=True)
class UsableGpu:
    number: int
    name: str
    memory_gib: float | None
    # GPUs in the same group can train a run together.
    group: str


def usable_gpus() -> list[UsableGpu]:
    """List the GPUs to train on: not integrated graphics, which would only hold the others back."""
    found: dict[int, UsableGpu] = {}
    machine = Machine.detect()
    for choice in machine.choices(None, None):
        number, card = choice.gpu, choice.card
        if number is not None and card and not card.integrated:
            group = str(number) if machine.host.system == "windows" else choice.backend
            memory = card.memory_mib and card.memory_mib / 1024
            found.setdefault(number, UsableGpu(number, card.label, memory, group))
    return [found[number] for number in sorted(found)]


def _gpu_for(torchrun: Torchrun, device: DeviceSettings) -> int | None:
    if device.backend == "cpu":
        return None
    named = device.gpus or (() if device.gpu is None else (device.gpu,))
    gpus = named or [gpu.number for gpu in usable_gpus()]
    if len(gpus) < torchrun.local_count:
        raise Refused(
            f"torchrun started {torchrun.local_count} processes on this machine, for {len(gpus)} "
            f"{'named' if named else 'usable'} GPUs.",
            "Give torchrun's --nproc-per-node the number of GPUs.",
            _LIST_GPUS,
        )
    return gpus[torchrun.local_number]
