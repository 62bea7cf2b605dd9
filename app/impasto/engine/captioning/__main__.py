"""The captioning worker for transformers. It holds the card until its job is done."""

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from impasto.captioning.describing import require_sight
from impasto.captioning.job import log_file
from impasto.captioning.request import Assignment, CaptionRequest
from impasto.captioning.routing import TORCH_GPU
from impasto.captioning.vision_language import find_vision_language_model
from impasto.captioning.worker import run_job
from impasto.captioning.writer import Writer
from impasto.engine import process
from impasto.engine.imports import import_libraries
from impasto.machine.probe import Probe
from impasto.runs.processes import queue
from impasto_backends.activation import activate
from impasto_backends.policy import Policy
from impasto_system.errors import ImpastoError
from impasto_system.progress import Cancelled
from impasto_system.worker import Caller, serve

# Left open, so that the card is free by the time that its lock is.
_held = contextlib.ExitStack()


def run(_kind: str, fields: dict[str, Any], assigned: dict[str, Any], caller: Caller) -> None:
    request, assignment = CaptionRequest(**fields), Assignment(**assigned)

    def load() -> Writer:
        caller.tell("loading", True)
        writer = _load(request, assignment, caller)
        caller.tell("loading", False)
        return writer

    try:
        run_job(request, load, caller)
    except (ImpastoError, Cancelled):
        raise
    except Exception as error:
        traceback.print_exc()
        raise process.explain(error, log_file()) from error


def _load(request: CaptionRequest, assignment: Assignment, caller: Caller) -> Writer:
    assert assignment.model
    files = find_vision_language_model(assignment.model, caller)
    if assignment.cpu_because or request.backend in (None, "cpu"):
        policy = activate("cpu", None)
    else:
        policy = _take_card(str(request.backend), request.gpu, assignment.device, caller)
    import_libraries(caller)
    from impasto.engine.captioning.describer import TransformersDescriber, measure

    why = assignment.cpu_because or "no graphics card is set up"
    describer = TransformersDescriber(files, assignment.title, measure(policy), why, caller)
    require_sight(
        describer, "Choose another model. If it is the publisher's own, update the driver."
    )
    return Writer(describer, request, caller)


def _take_card(backend: str, gpu: int | None, device: str, caller: Caller) -> Policy:
    """Wait for the card's turn, and return what the probe has found to work on it."""

    def while_waiting(_ahead: int) -> None:
        caller.progress("Waiting for the card, which is in use")

    _held.enter_context(queue.borrow_device(device, while_waiting))
    caller.tell("routed", TORCH_GPU)
    _, probe = Probe.of(Path(sys.executable), backend, gpu, caller).answer(lambda _: None)
    probe.give_notices(caller)
    # Only now, since the probe may have taught the backend a workaround.
    activate(backend, gpu)
    if probe.policy.compiles_on_first_use:
        caller.notice("The first job on this card translates its kernels, which can take minutes.")
    return probe.policy


if __name__ == "__main__":
    process.set_up_process()
    serve(run=run)
    process.finish_gpu_work()
    os._exit(0)
