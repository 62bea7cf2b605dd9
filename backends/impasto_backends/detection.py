"""Finds the GPUs, with no torch and no vendor SDK, by joining what every detector knows."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from impasto_backends.detectors import (
    amd_smi,
    apple,
    hipinfo,
    kfd,
    nvidia_smi,
    pci,
    rocm_smi,
    rocminfo,
    windows,
)
from impasto_backends.gpu import Gpu, fill_gaps
from impasto_backends.host import Host
from impasto_backends.tables import Tables, load_tables, user_file
from impasto_system.errors import Refused

# The first detector that sees a vendor says which of its GPUs there are; the others fill gaps.
# So the PCI bus, which also shows cards that a container was not given, comes last.
_DETECTORS: tuple[Callable[[Host], list[Gpu]], ...] = (
    nvidia_smi.find,
    kfd.find,
    windows.find,
    hipinfo.find,
    rocminfo.find,
    amd_smi.find,
    rocm_smi.find,
    apple.find,
    pci.find,
)


def find_gpus(host: Host) -> list[Gpu]:
    """List the GPUs. An index into this list is a GPU's number everywhere in Impasto."""
    tables = load_tables(host)
    with ThreadPoolExecutor(len(_DETECTORS)) as pool:
        answers = list(pool.map(lambda find: find(host), _DETECTORS))
    gpus: list[Gpu] = []
    for answer in answers:
        seen = [_with_arch_from_id(gpu, tables) for gpu in answer]
        vendors = {gpu.vendor for gpu in gpus}
        for known, new in match_gpus(gpus, seen).items():
            gpus[known] = fill_gaps(gpus[known], seen[new])
            if host.system == "windows":
                gpus[known] = _with_shared_memory(gpus[known], seen[new], tables)
        gpus += [gpu for gpu in seen if gpu.vendor not in vendors]
    gpus = [_with_integrated_from_arch(gpu, tables) for gpu in gpus]
    return _with_named_arch(gpus, host, tables)


def match_gpus(known: list[Gpu], seen: list[Gpu]) -> dict[int, int]:
    """Map indexes of `known` to those of the same GPUs in `seen`, since tools differ in order."""
    candidates = [
        (score, first, second)
        for first, one in enumerate(known)
        for second, other in enumerate(seen)
        if (score := match_score(one, other)) is not None
    ]
    pairs: dict[int, int] = {}
    for _, first, second in sorted(candidates, key=lambda candidate: -candidate[0]):
        if first not in pairs and second not in pairs.values():
            pairs[first] = second
    return pairs


def match_score(one: Gpu, other: Gpu) -> int | None:
    """Score how likely two records are to be the same GPU. None means that they cannot be."""
    if one.vendor != other.vendor:
        return None
    same_name = int(one.name is not None and one.name == other.name)
    for score, key in ((6, "pci_address"), (4, "device_id"), (2, "arch")):
        mine, theirs = getattr(one, key), getattr(other, key)
        if mine is not None and theirs is not None:
            return score + same_name if mine == theirs else None
    return same_name


def _with_shared_memory(gpu: Gpu, other: Gpu, tables: Tables) -> Gpu:
    """Use the larger memory size for an iGPU: HIP counts shared RAM, and the registry does not."""
    is_integrated = _with_integrated_from_arch(gpu, tables).integrated
    if is_integrated and (other.memory_mib or 0) > (gpu.memory_mib or 0):
        return replace(gpu, memory_mib=other.memory_mib)
    return gpu


def _with_arch_from_id(gpu: Gpu, tables: Tables) -> Gpu:
    """Take the arch from the PCI id: under HSA_OVERRIDE_GFX_VERSION, tools report a wrong one."""
    arch = tables.arch_of(gpu.device_id) if gpu.vendor == "amd" else None
    return replace(gpu, arch=arch or gpu.arch)


def _with_integrated_from_arch(gpu: Gpu, tables: Tables) -> Gpu:
    if gpu.arch not in tables.amd:
        return gpu
    return replace(gpu, integrated=gpu.integrated or tables.architecture(gpu.arch).integrated)


def _with_named_arch(gpus: list[Gpu], host: Host, tables: Tables) -> list[Gpu]:
    """Apply the user's `arch` only where none was detected: it may be for a card since removed."""
    arch = tables.preferences.arch
    cards = [gpu for gpu in gpus if gpu.vendor == "amd"]
    if arch is None or not cards:
        return gpus
    if "arch" in host.preferences and all(gpu.arch not in (None, arch) for gpu in cards):
        raise Refused(
            f"There is no {arch} here, only {' and '.join(str(gpu.arch) for gpu in cards)}.",
            f"Leave the architecture out. If that is wrong, give the card's PCI id to [amd.{arch}] "
            f"in {user_file(host)}.",
        )
    return [replace(gpu, arch=gpu.arch or arch) if gpu in cards else gpu for gpu in gpus]
