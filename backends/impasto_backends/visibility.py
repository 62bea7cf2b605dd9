"""Makes one GPU the engine's device 0, within what the user's own variables allow."""

from collections.abc import Sequence

from impasto_backends.base import Backend
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_system.errors import Refused

# Records which variable Impasto set, so that a child does not mistake it for the user's.
_OURS = "IMPASTO_SELECTED_WITH"


def users_variables(host: Host, backend: Backend) -> list[str]:
    """List the backend's visibility variables that the user has set. The first one counts."""
    names = backend.visibility_variables(host)
    return [name for name in names if name in host.environ and name != host.environ.get(_OURS)]


def hiding_variable(host: Host, backend: Backend, gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
    """Return the name of the user's variable that is known to hide this GPU, if any."""
    entries = _entries(host, backend)
    is_left_out = not any(_selects(entry, gpu) for entry in entries)
    if entries == ["-1"] or (is_left_out and is_understood(host, backend, gpu, gpus)):
        return next(iter(users_variables(host, backend)), None)
    return None


def is_understood(host: Host, backend: Backend, gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Return whether every entry of the user's variable names a known GPU of this vendor."""
    own = [card for card in gpus if card.vendor == gpu.vendor]
    return all(any(_selects(entry, card) for card in own) for entry in _entries(host, backend))


def selection(host: Host, backend: Backend, gpu: Gpu, gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the variables that make this GPU device 0. Refuse one that the user has hidden."""
    if hiding := hiding_variable(host, backend, gpu, gpus):
        cause = f"{hiding}={host.environ[hiding]} hides the {gpu.label}."
        raise Refused(cause, "Remove that variable, or choose a GPU that it names.")
    if variables := users_variables(host, backend):
        # A second variable indexes into the first one's list, so such a pair is left alone.
        named = [entry for entry in _entries(host, backend) if _selects(entry, gpu)]
        return {variables[0]: named[0]} if named and len(variables) == 1 else {}
    ours = backend.visibility_variables(host)
    if not ours or gpu.ordinal is None:
        return {}
    # CUDA's numbering may differ from nvidia-smi's, so a UUID is preferred.
    return {ours[0]: gpu.uuid or str(gpu.ordinal), _OURS: ours[0]}


def _entries(host: Host, backend: Backend) -> list[str]:
    variables = users_variables(host, backend)
    value = host.environ[variables[0]] if variables else ""
    return [entry.strip() for entry in value.split(",") if entry.strip()]


def _selects(entry: str, gpu: Gpu) -> bool:
    return entry == str(gpu.ordinal) or (gpu.uuid is not None and gpu.uuid.startswith(entry))
