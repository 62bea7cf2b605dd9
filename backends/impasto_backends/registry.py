"""The installed backends, and which of them suits this machine."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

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
from impasto_system.errors import Refused

# Also listed here, since a frozen program or a bare checkout has no entry points.
_BUILT_IN = (CudaBackend, RocmBackend, ZludaBackend, MpsBackend, XpuBackend, CpuBackend)


@dataclass(frozen=True, kw_only=True)
class Choice:
    backend: str
    # The index into `find_gpus`, and the GPU there. None for the CPU.
    gpu: int | None
    card: Gpu | None
    reason: str


@functools.cache
def all_backends() -> dict[str, Backend]:
    backends: dict[str, Backend] = {backend.name: backend() for backend in _BUILT_IN}
    point: EntryPoint
    for point in entry_points(group="impasto.backends"):
        if point.name not in backends:
            backends[point.name] = point.load()()
    return backends


def get_backend(name: str) -> Backend:
    backends = all_backends()
    if name not in backends:
        raise Refused(f"There is no backend {name!r}.", f"Choose from {', '.join(backends)}.")
    return backends[name]


def recommend(host: Host, gpus: Sequence[Gpu] | None = None) -> list[Choice]:
    """Every way to train on this machine, best first. The last is always the CPU."""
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
    """The GPU with this index, or else the backend's best. None if it has none."""
    driver = get_backend(backend)
    if driver.vendor is None:
        return None
    own = [card for card in gpus if card.vendor == driver.vendor]
    if gpu is None:
        offered = (choice.card for choice in recommend(host, gpus) if choice.backend == backend)
        best = min(own, key=lambda card: _rank(card, Fit.NATIVE), default=None)
        return next(offered, best)
    require_gpu_number(gpu, gpus)
    if gpus[gpu] not in own:
        raise Refused(
            f"GPU {gpu} is the {gpus[gpu].label}, which the {backend} backend cannot drive.",
            "Choose another GPU or backend; `impasto doctor` lists them.",
        )
    return gpus[gpu]


def require_gpu_number(gpu: int | None, gpus: Sequence[Gpu]) -> None:
    if gpu is not None and not 0 <= gpu < len(gpus):
        raise Refused(
            f"There is no GPU {gpu}: {len(gpus)} found, counted from 0.",
            "`impasto doctor` lists them with their numbers.",
        )


def _rank(gpu: Gpu, fit: Fit) -> tuple[bool, Fit, int]:
    # Integrated graphics may claim more memory than the card beside them.
    return bool(gpu.integrated), fit, -(gpu.memory_mib or 0)
