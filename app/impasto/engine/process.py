"""How an engine's process starts up and explains its end, whether it is alone or one rank of many.

torch is imported late: the backend must go first, and a waiting run should hold little memory.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import os
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.engine.link import RunLink
from impasto.machine.capabilities import Capabilities, measure_capabilities
from impasto.models.folder import ModelFolder
from impasto.models.lookup import file_notices
from impasto.models.specs import FamilySpec
from impasto.planning.hardware import Hardware
from impasto.planning.planner import DeviceBudget
from impasto.runs.starting.provenance import earlier_split
from impasto.settings.resolved import ResolvedSettings
from impasto_backends.activation import activate
from impasto_backends.diagnosis import diagnose, learn_from_failure
from impasto_system.errors import ImpastoError
from impasto_system.gc_pause import collector_paused
from impasto_system.home import cache_folder
from impasto_system.progress import Reporter

# A run rescans the dataset when an image changes during encoding, up to this many scans.
MOST_SCANS = 10


class MeasuredDevice(NamedTuple):
    budget: DeviceBudget
    capabilities: Capabilities
    hardware: Hardware


class _LossyOutput(io.FileIO):
    """Ignores write errors, or on a full disk any `print` would end the run unexplained."""

    def write(self, content: Any, /) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def set_up_process() -> None:
    """Set the output and the environment variables. Call it before any library reads them."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_LossyOutput(fd, "w", False), "utf-8", "replace", write_through=True)
        for fd in (1, 2)
    )
    faulthandler.enable()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Threads that spin while they wait make a step ten times as slow when a core is busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # By default compiled code goes to the temporary folder, and is lost at a restart.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))


def read_data(link: RunLink, settings: ResolvedSettings, spec: FamilySpec) -> TrainingSet:
    return build_training_set(settings, spec.bucket_step, link, earlier_split(link.run))


def start_device(
    backend: str,
    gpu: int | None,
    model: ModelFolder,
    settings: ResolvedSettings,
    reporter: Reporter,
) -> MeasuredDevice:
    """Probe the device with this model, start torch on it, and measure what it has free."""
    for notice in file_notices(model):
        reporter.notice(notice)
    python = Path(sys.executable)
    capabilities = measure_capabilities(python, backend, gpu, model, settings, reporter)
    # The probe may have taught the backend a workaround.
    activate(backend, gpu)
    reporter.progress("Starting PyTorch")
    import_libraries()
    from impasto.engine.device.policy import require_chosen_gpu
    from impasto.engine.device.replan import measure_device

    require_chosen_gpu()
    if capabilities.policy.compiles_on_first_use:
        reporter.notice(
            "The first run on this card translates its kernels: a stage can take minutes."
        )
    hardware = Hardware.in_use()
    return MeasuredDevice(measure_device(capabilities, hardware, settings), capabilities, hardware)


@functools.cache
def import_libraries() -> None:
    """Do the slow imports. The backend must be active."""
    with collector_paused():
        importlib.import_module("impasto.engine.jobs")
        # diffusers would import these lazily, when a model is loaded.
        importlib.import_module("diffusers.models.autoencoders")
        # Imports leave half a million lasting objects, which every collection would scan.
        gc.freeze()


def explain(error: Exception, log: Path | str) -> ImpastoError:
    """Return any failure as one with a cause and a remedy."""
    if isinstance(error, ImpastoError):
        return error
    text = "".join(traceback.format_exception(error))
    learn_from_failure(text)
    summary = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
    return diagnose(text) or ImpastoError(
        f"The engine failed with {summary}.", f"The details are in {log}."
    )


def peak_gib() -> float:
    """Return all the VRAM that torch took, graph pools included; without a GPU, the peak RAM."""
    torch = sys.modules.get("torch")
    for kind in ("cuda", "xpu"):
        # A lost device cannot answer.
        with contextlib.suppress(Exception):
            if (device := getattr(torch, kind)).is_initialized():
                return float(device.max_memory_reserved()) / 2**30
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**30
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
