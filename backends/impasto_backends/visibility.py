"""Makes one GPU the engine's device 0, within what the user's own variables allow."""

from collections.abc import Sequence

from impasto_backends.base import Backend
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_common.errors import Refused


def is_hidden(host: Host, backend: Backend, gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Whether a variable of the user's is understood, and leaves this GPU out."""
    variables = _set_by_user(host, backend)
    if not variables:
        return False
    entries = _entries(host, variables[0])
    if entries in ([], ["-1"]):
        return True
    own = [card for card in gpus if card.vendor == gpu.vendor]
    understood = all(any(_names(entry, card) for card in own) for entry in entries)
    return understood and not any(_names(entry, gpu) for entry in entries)


def selection(host: Host, backend: Backend, gpu: Gpu, gpus: Sequence[Gpu]) -> dict[str, str]:
    """The variable to set, if any."""
    variables = _set_by_user(host, backend)
    if is_hidden(host, backend, gpu, gpus):
        raise Refused(
            f"{variables[0]}={host.environ[variables[0]]} hides the {gpu.label}.",
            "Remove that variable, or choose a GPU that it names.",
        )
    if variables:
        # A second variable counts within the first, so such a pair is left alone.
        named = [entry for entry in _entries(host, variables[0]) if _names(entry, gpu)]
        return {variables[0]: named[0]} if named and len(variables) == 1 else {}
    ours = backend.visibility_variables(host)
    if not ours or gpu.ordinal is None:
        return {}
    # CUDA may number the cards otherwise than nvidia-smi does; a UUID is sure.
    return {ours[0]: gpu.uuid or str(gpu.ordinal)}


def _set_by_user(host: Host, backend: Backend) -> list[str]:
    return [name for name in backend.visibility_variables(host) if name in host.environ]


def _entries(host: Host, variable: str) -> list[str]:
    return [entry.strip() for entry in host.environ[variable].split(",") if entry.strip()]


def _names(entry: str, gpu: Gpu) -> bool:
    return entry == str(gpu.ordinal) or (gpu.uuid is not None and gpu.uuid.startswith(entry))
