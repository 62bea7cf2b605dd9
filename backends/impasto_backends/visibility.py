"""Makes one GPU the engine's device 0, within what the user's own variables allow."""

from collections.abc import Sequence

from impasto_backends.base import Backend
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_system.errors import Refused

# Names the variable that we set, since later activations and child processes inherit it.
_OURS = "IMPASTO_SELECTED_WITH"


def hiding_variable(host: Host, backend: Backend, gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
    """The user's variable that leaves this GPU out, as far as its value is understood."""
    variables = _set_by_user(host, backend)
    if not variables:
        return None
    entries = _entries(host, variables[0])
    if entries in ([], ["-1"]):
        return variables[0]
    is_named = any(_selects(entry, gpu) for entry in entries)
    return variables[0] if is_understood(host, backend, gpu, gpus) and not is_named else None


def is_understood(host: Host, backend: Backend, gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Whether each entry of the user's variable, if there is one, is a GPU of this one's vendor."""
    variable = users_variable(host, backend)
    own = [card for card in gpus if card.vendor == gpu.vendor]
    entries = _entries(host, variable) if variable else []
    return all(any(_selects(entry, card) for card in own) for entry in entries)


def users_variable(host: Host, backend: Backend) -> str | None:
    return next(iter(_set_by_user(host, backend)), None)


def selection(host: Host, backend: Backend, gpu: Gpu, gpus: Sequence[Gpu]) -> dict[str, str]:
    """The variables to set, if any."""
    if hiding := hiding_variable(host, backend, gpu, gpus):
        raise Refused(
            f"{hiding}={host.environ[hiding]} hides the {gpu.label}.",
            "Remove that variable, or choose a GPU that it names.",
        )
    if variables := _set_by_user(host, backend):
        # A second variable counts within the first, so such a pair is left alone.
        named = [entry for entry in _entries(host, variables[0]) if _selects(entry, gpu)]
        return {variables[0]: named[0]} if named and len(variables) == 1 else {}
    ours = backend.visibility_variables(host)
    if not ours or gpu.ordinal is None:
        return {}
    # CUDA may number the cards otherwise than nvidia-smi does; a UUID is sure.
    return {ours[0]: gpu.uuid or str(gpu.ordinal), _OURS: ours[0]}


def _set_by_user(host: Host, backend: Backend) -> list[str]:
    names = backend.visibility_variables(host)
    return [name for name in names if name in host.environ and name != host.environ.get(_OURS)]


def _entries(host: Host, variable: str) -> list[str]:
    return [entry.strip() for entry in host.environ[variable].split(",") if entry.strip()]


def _selects(entry: str, gpu: Gpu) -> bool:
    return entry == str(gpu.ordinal) or (gpu.uuid is not None and gpu.uuid.startswith(entry))
