"""The installed backends, and which of them suits this machine."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points

from impasto_backends import visibility
from impasto_backends.base import Backend, Fit
from impasto_backends.cpu import CpuBackend
from impasto_backends.cuda import CudaBackend
from impasto_backends.detection import find_gpus
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.mps import MpsBackend
from impasto_backends.rocm import RocmBackend
from impasto_backends.xpu import XpuBackend
from impasto_backends.zluda import ZludaBackend
from impasto_system.actions import action
from impasto_system.errors import Refused

# The built-ins are listed here too, since a bundle or a bare checkout has no entry points.
_BUILT_IN = (CudaBackend, RocmBackend, ZludaBackend, MpsBackend, XpuBackend, CpuBackend)
_LIST_GPUS = action("list the GPUs with their numbers", "doctor")


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A way to train: a backend, on one GPU."""

    backend: str
    # The index into `find_gpus`, and the GPU there. None for the CPU.
    gpu: int | None
    card: Gpu | None
    reason: str

    @property
    def device_name(self) -> str:
        return self.card.label if self.card else "CPU"


@functools.cache
def all_backends() -> dict[str, Backend]:
    backends: dict[str, Backend] = {backend.name: backend() for backend in _BUILT_IN}
    for point in entry_points(group="impasto.backends"):
        if point.name not in backends:
            backends[point.name] = point.load()()
    return backends


def get_backend(name: str) -> Backend:
    backends = all_backends()
    if name not in backends:
        raise Refused(f"There is no backend {name!r}.", f"Choose from {', '.join(backends)}.")
    return backends[name]


def backends_for(gpu: Gpu) -> list[Backend]:
    """List the backends of a GPU's vendor, the native one first."""
    return [backend for backend in all_backends().values() if backend.vendor == gpu.vendor]


def recommend(host: Host, gpus: Sequence[Gpu] | None = None) -> list[Choice]:
    """List every way to train on this machine, best first. The last is always the CPU."""
    gpus = find_gpus(host) if gpus is None else gpus
    ranked = []
    for backend in all_backends().values():
        for index, gpu in enumerate(gpus):
            if gpu.vendor != backend.vendor or visibility.hiding_variable(host, backend, gpu, gpus):
                continue
            if offer := backend.detect(host, gpu):
                choice = Choice(backend=backend.name, gpu=index, card=gpu, reason=offer.reason)
                ranked.append((_rank(gpu, offer.fit), choice))
    choices = [choice for _, choice in sorted(ranked, key=lambda pair: pair[0])]
    why = "The CPU always works" if choices else "No usable GPU was found, which leaves the CPU"
    if host.unresponsive and not choices:
        why = f"No answer came from {', '.join(sorted(host.unresponsive))}, which leaves the CPU"
    reason = f"{why}. It will do for the demo, but is far too slow for large models."
    return [*choices, Choice(backend="cpu", gpu=None, card=None, reason=reason)]


def choose_gpu(host: Host, backend: str, gpu: int | None, gpus: Sequence[Gpu]) -> Gpu | None:
    """Return the GPU with this index, or else the backend's best, if it has one."""
    vendor = get_backend(backend).vendor
    if vendor is None:
        return None
    own = [card for card in gpus if card.vendor == vendor]
    if gpu is None:
        offered = (choice.card for choice in recommend(host, gpus) if choice.backend == backend)
        return next(offered, min(own, key=lambda card: _rank(card, Fit.NATIVE), default=None))
    require_gpu_number(gpu, gpus)
    if gpus[gpu] not in own:
        cause = f"GPU {gpu} is the {gpus[gpu].label}, which the {backend} backend cannot drive."
        raise Refused(cause, "Choose another GPU or backend.", _LIST_GPUS)
    return gpus[gpu]


def require_gpu_number(gpu: int | None, gpus: Sequence[Gpu]) -> None:
    if gpu is not None and not 0 <= gpu < len(gpus):
        raise Refused(f"There is no GPU {gpu}: {len(gpus)} found, counted from 0.", "", _LIST_GPUS)


def _rank(gpu: Gpu, fit: Fit) -> tuple[bool, Fit, int]:
    # iGPUs rank last, since one may report more memory than the discrete card beside it.
    return bool(gpu.integrated), fit, -(gpu.memory_mib or 0)
