"""The probe's results on disk, kept for as long as the card, its driver and torch stay the same."""

import contextlib
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from impasto import __version__
from impasto_backends.activation import Activation
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from impasto_system.errors import ImpastoError
from impasto_system.files import write_atomically

FORMAT = 2
_SHAPING_VARIABLES = ("HSA_", "MIOPEN_", "ROCBLAS_", "TORCH_", "PYTORCH_", "DISABLE_ADDMM_")
_PRINT_TORCH_BUILD = (
    "import importlib.util, pathlib;"
    "print(pathlib.Path(importlib.util.find_spec('torch').origin, '..', 'version.py')"
    ".resolve().read_text())"
)


@dataclass(frozen=True)
class Result:
    passed: bool
    detail: str
    # False for a lack of memory, time or disk, which says nothing against the card.
    is_conclusive: bool = True


class ProbeCache:
    """A file for each result, so that two runs may measure at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, question: object) -> Result | None:
        with contextlib.suppress(OSError, ValueError):
            match json.loads(self._file(question).read_bytes()):
                case {"format": int(found), "passed": bool(passed), "detail": str(detail)}:
                    return Result(passed, detail) if found == FORMAT else None
        return None

    def put(self, question: object, result: Result) -> None:
        with contextlib.suppress(ImpastoError):
            stored = {"format": FORMAT, "passed": result.passed, "detail": result.detail}
            write_atomically(self._file(question), json.dumps(stored), durable=False)

    def clear(self) -> None:
        for file in self._folder.glob("*.json"):
            with contextlib.suppress(OSError):
                file.unlink()

    def _file(self, question: object) -> Path:
        return self._folder / f"{_digest(question)}.json"


def cache_for(host: Host, python: Path, activation: Activation, packages: str) -> ProbeCache:
    """Return the cache of this stack: of all that a result depends on, other than the check."""
    policy, gpu = activation.policy, activation.gpu
    variables = {**host.environ, **activation.variables}
    plan = get_backend(policy.backend or "cpu").install_plan(host, gpu)
    stack = _digest(
        __version__,
        host.run(str(python), "-P", "-c", _PRINT_TORCH_BUILD, timeout_s=60) or str(python),
        packages,
        asdict(policy),
        gpu and (gpu.vendor, gpu.arch, gpu.device_id, gpu.uuid or gpu.ordinal, gpu.driver),
        plan.hip_sdk and plan.hip_sdk.version,
        [download.url for download in plan.downloads],
        {name: value for name, value in variables.items() if name.startswith(_SHAPING_VARIABLES)},
    )
    return ProbeCache(host.cache_folder() / "probe" / stack)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]
