"""An engine's life: take the run, wait for the device, work, and say how it ended.

torch is imported late: the backend must go first, and a waiting run should hold little memory.
"""

import contextlib
import faulthandler
import functools
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import psutil
from wakepy import keep

from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.dataset.media.digests import PictureChanged
from impasto.engine.device.compiles import reporting_compiles
from impasto.engine.libraries import import_libraries
from impasto.engine.link import Interrupted, RunLink
from impasto.machine.capabilities import measure_capabilities
from impasto.models.folder import ModelFolder
from impasto.models.lookup import fetch_model, file_notices
from impasto.models.specs import FamilySpec
from impasto.planning.footprint import Workload
from impasto.planning.forecast import as_stored, describe_workload, require_fit_before_download
from impasto.planning.hardware import Hardware
from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.results import export_results
from impasto.runs.processes import queue
from impasto.runs.processes.crash import how_to_go_on
from impasto.runs.processes.launch import Launch
from impasto.runs.processes.supervisor import supervise
from impasto.runs.starting.provenance import earlier_split
from impasto.runs.starting.resuming import remaining_workload
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto_backends.activation import activate
from impasto_backends.diagnosis import diagnose, learn_from_failure
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import remove_partial_files
from impasto_system.home import cache_folder


class _Lossy(io.FileIO):
    def write(self, content: Any, /) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def lose_output_that_does_not_fit() -> None:
    """Or any library's `print` would end the run, and no failure could be reported."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Lossy(number, "w", closefd=False), "utf-8", "replace", write_through=True)
        for number in (1, 2)
    )


# Each time that a picture is saved while the run encodes them, it scans again.
MOST_SCANS = 10
_Run = Callable[[Callable[..., None], Workload], None]
_DEFAULT_VARIABLES = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # Threads that spin while they wait make a step ten times as slow when a core is busy.
    "OMP_WAIT_POLICY": "PASSIVE",
}


def main(argument: str) -> NoReturn:
    launch = Launch.model_validate(json.loads(argument))
    run = RunFolder(Path(launch.run))
    faulthandler.enable()
    set_variables()
    with run.engine_lock().acquire(timeout=10):
        link = RunLink(run, launch.assignment.owner)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: link.request("pause"))
        link.emit(
            events.Started(
                task=launch.assignment.task,
                pid=os.getpid(),
                owner=launch.assignment.owner,
                backend=launch.backend,
                device=launch.device_name,
            )
        )
        if launch.assignment.news:
            link.notice(launch.assignment.news)
        ended = _attempt(launch, link)
        ended.peak_gib = ended.peak_gib or peak_gib()
        link.emit(ended)
        # Leaving at once frees the lock and the card together, and skips a slow teardown.
        os._exit(int(ended.outcome == "failed"))


def set_variables() -> None:
    # By default compiled code goes to the temporary folder, and is lost at a restart.
    lasting = {"TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "compiled")}
    os.environ.update(_DEFAULT_VARIABLES | lasting | os.environ)


def _attempt(launch: Launch, link: RunLink) -> events.Ended:
    try:
        for folder in (link.run.path, link.run.checkpoints, link.run.samples, link.run.judging):
            remove_partial_files(folder)
        if launch.ranks:
            return _supervise(launch, link)
        activate(launch.backend, launch.gpu)
        with (
            queue.acquire_device(link.run, launch.device_key, _Waiting(link)),
            keep.running(on_fail="pass"),
        ):
            _work(launch, link)
    except Interrupted as interruption:
        return _interrupted(launch, link, interruption.outcome)
    except Refused as error:
        return events.Ended(outcome="failed", cause=error.cause, remedy=error.remedy, refused=True)
    except Exception as error:
        traceback.print_exc()
        known = error if isinstance(error, ImpastoError) else explain(error, link.run.log)
        remedy = f"{known.remedy} {how_to_go_on(link.run)}"
        return events.Ended(outcome="failed", cause=known.cause, remedy=remedy)
    return events.Ended(outcome="finished")


def _supervise(launch: Launch, link: RunLink) -> events.Ended:
    with keep.running(on_fail="pass"), contextlib.ExitStack() as stack:
        # Whoever runs torchrun has chosen the moment, on machines that this queue does not see.
        if not launch.ranks[0].under_torchrun:
            devices = [rank.device_key for rank in launch.ranks]
            stack.enter_context(
                queue.acquire_devices(link.run, devices, _Waiting(link, imports=False))
            )
        python, take_pause = Path(sys.executable), functools.partial(link.take, "pause")
        owner = launch.assignment.owner
        verdict = supervise(python, link.run, launch.ranks, owner, link, take_pause)
    verdict.raise_failure()
    assert verdict.outcome != "again"
    return replace(_interrupted(launch, link, verdict.outcome), peak_gib=verdict.peak_gib)


def _interrupted(launch: Launch, link: RunLink, outcome: events.Outcome) -> events.Ended:
    """A stop writes the adapter even if it comes before the model has loaded."""
    try:
        if outcome == "stopped" and launch.assignment.task == "train":
            export_results(link.run, link.run.settings(), link)
    except ImpastoError as error:
        remedy = f"{error.remedy} `{link.run.command_line('export')}` writes the adapter."
        return events.Ended(outcome="failed", cause=error.cause, remedy=remedy)
    return events.Ended(outcome=outcome)


def _work(launch: Launch, link: RunLink) -> None:
    settings, assignment = link.run.settings(), launch.assignment
    if assignment.judge:
        settings = settings.model_copy(update={"judge": assignment.judge})
    if assignment.task == "train":
        require_fit_before_download(settings, functools.partial(_read_data, link, settings))
    model = fetch_model(settings.model.source, link, settings.model)
    for notice in file_notices(model):
        link.notice(notice)
    capabilities = measure_capabilities(
        Path(sys.executable), launch.backend, launch.gpu, model, settings, link
    )
    # The probe may have taught the backend a workaround.
    activate(launch.backend, launch.gpu)
    link.progress("Starting PyTorch")
    import_libraries()
    from impasto.engine import jobs
    from impasto.engine.device.policy import require_chosen_card
    from impasto.engine.device.replan import Replanner, measure_card

    require_chosen_card()
    if capabilities.policy.compiles_on_first_use:
        link.notice("The first run on this card translates its kernels: a stage can take minutes.")
    hardware = Hardware.in_use()
    card = measure_card(capabilities, hardware, settings)
    fitter = Replanner(card, capabilities, hardware, settings, link)

    def run(task: Callable[..., None], work: Workload) -> None:
        with reporting_compiles(link, capabilities.policy):
            fitter.run(task, as_stored(work, model))

    drawing = replace(
        describe_workload(model.spec, settings), batch_size=1, batches=1, shards=1, split=1
    )
    if assignment.task == "sample":
        saved = find_checkpoint(link.run, assignment.checkpoint)
        run(
            functools.partial(jobs.sample, link, settings, model, saved, assignment.prompts),
            drawing,
        )
    elif assignment.task == "judge":
        data = _read_data(link, settings, model.spec)
        run(functools.partial(jobs.judge_run, link, settings, model, data), drawing)
    else:
        _train(link, settings, model, run, fitter.after_step)


def _read_data(link: RunLink, settings: ResolvedSettings, spec: FamilySpec) -> TrainingSet:
    return build_training_set(settings, spec.bucket_step, link, earlier_split(link.run))


def _train(
    link: RunLink,
    settings: ResolvedSettings,
    model: ModelFolder,
    run: _Run,
    after_step: Callable[[float], None],
) -> None:
    from impasto.engine import jobs

    said: set[str] = set()
    for scans_left in reversed(range(MOST_SCANS)):
        data = _read_data(link, settings, model.spec)
        for notice in (notice for notice in data.notices if notice not in said):
            link.notice(notice)
        said.update(data.notices)
        task = functools.partial(jobs.train, link, settings, model, data, after_step=after_step)
        try:
            run(task, remaining_workload(link.run, model.spec, settings, data))
            break
        except PictureChanged as change:
            if not scans_left:
                raise
            link.notice(f"{change.cause} The pictures are read again.")


class _Waiting:
    def __init__(self, link: RunLink, imports: bool = True) -> None:
        self._link, self._imports = link, imports
        self._ahead = 0

    def __call__(self, ahead: int) -> None:
        self._link.check_interrupted()
        if ahead != self._ahead:
            self._ahead = ahead
            self._link.emit(events.Queued(ahead=ahead))
        if ahead == 1 and self._imports:
            # The next in line spends its wait on the slow imports.
            import_libraries()


def explain(error: Exception, log: Path | str) -> ImpastoError:
    text = "".join(traceback.format_exception(error))
    learn_from_failure(text)
    summary = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
    return diagnose(text) or ImpastoError(
        f"The engine failed with {summary}.", f"The details are in {log}."
    )


def peak_gib() -> float:
    """All that torch took from the card, graph pools included; without one, the peak RAM."""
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
