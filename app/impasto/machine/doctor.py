"""Examines the machine: what it has, what to train on, and what stands in the way."""

import contextlib
import getpass
import json
import platform
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from impasto import __version__
from impasto_backends import workarounds
from impasto_backends.detectors import nvidia_smi
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.monitor import Monitor, Snapshot
from impasto_backends.registry import Choice, all_backends, backends_for, get_backend, recommend
from impasto_backends.tables import load_tables
from impasto_installers.engines import Engine, choose_engine
from impasto_installers.environments import Environment, current_environment, log_file
from impasto_installers.machine import Machine
from impasto_system.documents import load_json
from impasto_system.errors import ImpastoError
from impasto_system.files import refuse_to_replace, write_atomically

REPORT_FORMAT = 1
REPORT_NAME = "impasto-report.json"
_LARGEST_REPORT = 2**22
_LOG_LINES = 60
_TELLING_VARIABLES = re.compile(
    r"(CUDA|HIP|ROCR|ROCM|HSA|MIOPEN|ROCBLAS|PYTORCH|TORCH|ZLUDA|ZE|IMPASTO)_.*"
)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL", re.IGNORECASE)
_PRIVATE = (
    (r"(?<=://)[^/\s]+@", "<removed>@"),
    (r"\b(hf_|gh[pousr]_|github_pat_|sk-|pypi-)[\w-]{16,}", "<removed>"),
    (r"((?:token|secret|password|key|signature)=|Bearer )[^\s&]+", r"\1<removed>"),
    (r"([\\/](?:Users|home)[\\/]+)[^\\/\n]+", r"\1<user>"),
    (r"GPU-[0-9a-f-]{36}", "GPU-<removed>"),
)


@dataclass(frozen=True, kw_only=True)
class Findings:
    system: str
    gpus: tuple[Gpu, ...]
    # What to call each GPU, even if no tool names it.
    labels: tuple[str, ...]
    live: Snapshot
    # Best first.
    choices: tuple[Choice, ...]
    environments: tuple[Environment, ...]
    # What a run would use now.
    engine: Engine | None
    problems: tuple[ImpastoError, ...]
    notes: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        engine = self.engine
        choices = [{"backend": c.backend, "gpu": c.gpu, "reason": c.reason} for c in self.choices]
        shown = ("name", "vendor", "arch", "memory_mib", "integrated", "driver", "pci_address")
        return {
            "version": __version__,
            "system": self.system,
            "gpus": [
                {key: getattr(gpu, key) for key in shown}
                | {"device_id": gpu.device_id and f"{gpu.device_id:04x}", "live": asdict(reading)}
                for gpu, reading in zip(self.gpus, self.live.gpus, strict=True)
            ],
            "ram_used_mib": self.live.ram_used_mib,
            "ram_total_mib": self.live.ram_total_mib,
            "cpu_percent": self.live.cpu_percent,
            "recommended": choices[0],
            "alternatives": choices[1:],
            "environments": [
                {"backend": each.backend, "torch": each.torch_version, "folder": str(each.folder)}
                for each in self.environments
            ],
            "engine": engine and {"backend": engine.backend, "python": str(engine.python)},
            "problems": [{"cause": each.cause, "remedy": each.remedy} for each in self.problems],
            "notes": list(self.notes),
        }


def examine(host: Host) -> Findings:
    machine, engine = Machine.detect(host), None
    monitor = Monitor(host, machine.gpus)
    choices = recommend(host, machine.gpus)
    problems = _problems(machine, choices)
    try:
        engine = choose_engine(None, None, machine)
    except ImpastoError as error:
        problems.append(error)
    live = monitor.read()
    problems = [*machine.stuck_tools(), *machine.system_advice(), *problems]
    return Findings(
        system=_system(host),
        gpus=machine.gpus,
        labels=tuple(_label(host, gpu) for gpu in machine.gpus),
        live=live,
        choices=tuple(choices),
        environments=tuple(_environments()),
        engine=engine,
        problems=tuple({problem.cause: problem for problem in problems}.values()),
        notes=tuple(_notes(machine, choices[0])),
    )


def write_report(
    host: Host,
    findings: Findings,
    file: Path,
    overwrite: bool = False,
    full_check: dict[str, Any] | None = None,
) -> None:
    """Write the findings, the variables that bear on GPUs and the end of set-up's log."""
    require_room_for_report(file, overwrite)
    variables = {
        name: "<removed>" if _SECRET_NAME.search(name) else value
        for name, value in sorted(host.environ.items())
        if _TELLING_VARIABLES.fullmatch(name)
    }
    report = {
        "format": REPORT_FORMAT,
        **({"full_check": full_check} if full_check else {}),
        **findings.as_json(),
        "python": sys.version,
        "nvidia": nvidia_smi.versions(host),
        "variables": variables,
        "setup_log": (host.read_text(log_file()) or "").splitlines()[-_LOG_LINES:],
    }
    public = _without_private(report, _private_words(host))
    write_atomically(file, json.dumps(public, indent=1, ensure_ascii=False) + "\n")


def require_room_for_report(file: Path, overwrite: bool) -> None:
    """Refuse to replace any file but an earlier report, unless `overwrite` is given."""
    refuse_to_replace(file, overwrite or _is_report(file))


def _is_report(file: Path) -> bool:
    try:
        is_small = file.is_file() and file.stat().st_size < _LARGEST_REPORT
        return is_small and load_json(file.read_bytes()).keys() >= {"format", "gpus", "setup_log"}
    except (OSError, ValueError, AttributeError):
        return False


def _system(host: Host) -> str:
    if sys.platform == "win32":
        return f"Windows, build {sys.getwindowsversion().build}"
    name = "macOS " + platform.mac_ver()[0] if host.system == "macos" else "Linux"
    return f"{name} ({platform.release()}, {platform.machine()}{', WSL' if host.is_wsl() else ''})"


def _label(host: Host, gpu: Gpu) -> str:
    return gpu.name or load_tables(host).architecture(gpu.arch).cards or gpu.label


def _environments() -> Iterator[Environment]:
    for backend in all_backends():
        # `choose_engine` reports a record that cannot be read.
        with contextlib.suppress(ImpastoError):
            if environment := current_environment(backend):
                yield environment


def _problems(machine: Machine, choices: list[Choice]) -> list[ImpastoError]:
    """Collect each GPU's problems under its best backend. Skip an iGPU if another GPU works."""
    problems = []
    for index, gpu in enumerate(machine.gpus):
        if not gpu.integrated or choices[0].gpu in (None, index):
            offered = [get_backend(choice.backend) for choice in choices if choice.gpu == index]
            problems += (offered or backends_for(gpu))[0].advice(machine.host, gpu)
    return problems


def _notes(machine: Machine, best: Choice) -> Iterator[str]:
    host = machine.host
    for index, gpu in enumerate(machine.gpus):
        if hiding := machine.hiding_variable(gpu):
            yield f"Your variable {hiding}={host.environ[hiding]} hides GPU {index}."
        elif not any(
            each.detect(host, gpu) or each.advice(host, gpu) for each in backends_for(gpu)
        ):
            yield f"PyTorch has no build for GPU {index} on this system."
    said = {str(each) for each in _problems(machine, [best])}
    yield from (note for note in machine.plans(best)[0].notes if note not in said)
    if best.backend == "rocm" and "HSA_OVERRIDE_GFX_VERSION" in host.environ:
        yield (
            "Your HSA_OVERRIDE_GFX_VERSION is kept, but is better removed: Impasto sets it when "
            "it is needed, and otherwise it causes crashes."
        )
    if learned := sorted(workarounds.remembered(host)):
        yield (
            f"Since an earlier failure, these workarounds are on: {', '.join(learned)}. "
            f"Delete {workarounds.store(host).path} to try without them."
        )


def _private_words(host: Host) -> list[tuple[str, str]]:
    """List patterns for what is private on this machine, with what to put in their place."""
    secrets = [v for name, v in host.environ.items() if _SECRET_NAME.search(name) and len(v) >= 8]
    names = {host.variable(name) for name in ("USER", "USERNAME", "LOGNAME")}
    homes = {host.variable(name) for name in ("HOME", "USERPROFILE")}
    with contextlib.suppress(OSError, KeyError, ImportError):
        names.add(getpass.getuser())
    return [
        *((re.escape(secret), "<removed>") for secret in secrets),
        *((rf"{re.escape(home)}(?![^\W_])", "~") for home in homes if home and len(home) > 1),
        *_PRIVATE,
        *((rf"(?<![^\W_]|<){re.escape(name)}(?![^\W_])", "<user>") for name in names if name),
    ]


def _without_private(value: Any, private: list[tuple[str, str]]) -> Any:
    if isinstance(value, dict):
        return {key: _without_private(item, private) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_private(item, private) for item in value]
    if isinstance(value, str):
        for pattern, replacement in private:
            value = re.sub(pattern, replacement, value, flags=re.IGNORECASE)
    return value
