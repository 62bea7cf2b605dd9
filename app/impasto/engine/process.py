"""How an engine's process starts up and explains its end, whether it is alone or one rank of many.

torch is imported late: the backend must go first, and a waiting run should hold little memory.
"""

import contextlib
import faulthandler
import io
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.engine.imports import hide_unused_packages, import_libraries
from impasto.engine.link import RunLink
from impasto.machine.capabilities import Capabilities, Expectation
from impasto.machine.early_check import EarlyCheck
from impasto.models.folder import ModelFolder
from impasto.models.lookup import file_notices
from impasto.models.specs import FamilySpec
from impasto.planning.footprint import Workload
from impasto.planning.hardware import MARGIN_GIB, Hardware, free_ram_gib, usable_gib
from impasto.planning.planner import DeviceBudget
from impasto.runs.starting.provenance import earlier_split
from impasto.settings.resolved import ResolvedSettings
from impasto_backends.activation import activate, active
from impasto_backends.diagnosis import diagnose, learn_from_failure
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

# A run rescans the dataset when an image changes during encoding, up to this many scans.
MOST_SCANS = 10
_SECONDS_FOR_LAST_KERNELS = 10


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
    hide_unused_packages()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Threads that spin while they wait make a step ten times as slow when a core is busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def read_data(link: RunLink, settings: ResolvedSettings, spec: FamilySpec) -> TrainingSet:
    return build_training_set(
        settings, spec.bucket_step, link, earlier_split(link.run), lengths=spec.clip_lengths
    )


class DeviceStart:
    """The start of the activated device. The probe runs from now until `finish` or `close`.

    Only the fast paths of the `expected` work's plan are checked. With None, all are.
    """

    def __init__(
        self,
        backend: str,
        gpu: int | None,
        spec: FamilySpec,
        settings: ResolvedSettings,
        expected: Workload | None,
    ) -> None:
        self._backend, self._gpu, self._settings = backend, gpu, settings
        self._check: EarlyCheck | None = None
        # The CPU is the reference for every other backend, so there is nothing to check.
        if backend != "cpu":
            expectation = Expectation(expected, _likely_budget(settings)) if expected else None
            python = Path(sys.executable)
            self._check = EarlyCheck(python, backend, gpu, spec, settings, expectation)

    def provide(self, model: ModelFolder, reporter: Reporter) -> None:
        """Hand over the model once all its files are here, and start hashing them."""
        for notice in file_notices(model):
            reporter.notice(notice)
        if self._check:
            self._check.provide(model)
        # The digests are cached. An error comes again in the stage that needs the digest.
        hashing = ThreadPoolExecutor(1)
        hashing.submit(model.fingerprint, tuple(model.spec.components.text))
        hashing.submit(model.weight_digests)

    def finish(self, reporter: Reporter) -> MeasuredDevice:
        """Import, wait for the probe, start torch on the device, and measure what it has free."""
        try:
            import_libraries(reporter)
        except Exception:
            # The probe meets a broken installation too, and knows its remedy.
            if self._check:
                self._check.result(reporter)
            raise
        from impasto.engine.device.policy import require_chosen_gpu
        from impasto.engine.device.replan import measure_device

        capabilities = Capabilities(policy=active().policy)
        if self._check:
            capabilities, probe = self._check.result(reporter)
            if probe.seconds:
                times = "; ".join(f"{name} {taken:.1f}" for name, taken in probe.seconds.items())
                print(f"The probe's seconds: {times}")
            # The probe may have taught the backend a workaround.
            activate(self._backend, self._gpu)
        reporter.progress("Starting the engine")
        require_chosen_gpu()
        if capabilities.policy.compiles_on_first_use:
            reporter.notice(
                "The first run on this card translates its kernels: a stage can take minutes."
            )
        hardware = Hardware.in_use()
        budget = measure_device(capabilities, hardware, self._settings)
        return MeasuredDevice(budget, capabilities, hardware)

    def close(self) -> None:
        if self._check:
            self._check.close()


def start_device(
    backend: str,
    gpu: int | None,
    model: ModelFolder,
    settings: ResolvedSettings,
    reporter: Reporter,
) -> MeasuredDevice:
    """Start the device for one rank of many, with all that their common plan may use checked."""
    with contextlib.closing(DeviceStart(backend, gpu, model.spec, settings, None)) as start:
        start.provide(model, reporter)
        return start.finish(reporter)


def _likely_budget(settings: ResolvedSettings) -> DeviceBudget:
    """Estimate the memory without torch, before the probe takes its share."""
    hardware, ram = Hardware.in_use(), free_ram_gib()
    total = hardware.total_vram_gib() or ram
    vram = usable_gib(settings, total, total - MARGIN_GIB)
    return hardware.budget(active().policy, settings, vram, ram)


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


def finish_gpu_work() -> None:
    """Wait briefly for queued kernels: on Windows, HIP hangs a process that exits with any."""

    def synchronize(cuda: Any) -> None:
        # A lost device cannot answer.
        with contextlib.suppress(Exception):
            cuda.synchronize()

    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        waiting = threading.Thread(target=synchronize, args=(cuda,), daemon=True)
        waiting.start()
        waiting.join(_SECONDS_FOR_LAST_KERNELS)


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
