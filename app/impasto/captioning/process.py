"""A job's own process: take the order, choose the provider, work, and say how it ended."""

import contextlib
import faulthandler
import json
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from wakepy import keep

from impasto.captioning.convert import conversions_folder, converted
from impasto.captioning.fetch import discard_download, find_model
from impasto.captioning.messages import Cancelled, JobRequest, Message
from impasto.captioning.models import DamagedModel, read_prose_config
from impasto.captioning.request import CaptionRequest, Request
from impasto.captioning.routing import CPU, Route, choose_route
from impasto.captioning.work import Model, work
from impasto.runs.processes.launch import is_running
from impasto_backends.activation import plan_activation
from impasto_backends.host import Host
from impasto_system.errors import ImpastoError


class _Link:
    def __init__(self, pipe: TextIO, order: JobRequest) -> None:
        self._pipe = pipe
        self._order = order
        self._last = ("", -1)
        self._cancelled = False
        self.interrupt: Callable[[], None] = lambda: None
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, message: Message) -> None:
        # json, unlike pydantic, carries file names that are not valid Unicode.
        with contextlib.suppress(OSError):
            print(
                json.dumps(message.model_dump(exclude_defaults=True)), file=self._pipe, flush=True
            )

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self._cancelled:
            raise Cancelled
        # A download reports every chunk.
        thousandths = done * 1000 // total if total else 0
        if (stage, thousandths) != self._last:
            self._last = (stage, thousandths)
            self.send(Message(progress=(stage, done, total)))

    def notice(self, message: str) -> None:
        self.send(Message(notice=message))

    def route(self, route: Route) -> None:
        self.send(Message(provider=route.provider, provider_line=route.line))

    def _watch(self) -> None:
        while is_running(self._order.owner) and not self._order.cancel_file.exists():
            time.sleep(0.05)
        self._cancelled = True
        self.interrupt()


def main() -> None:
    faulthandler.enable()
    # Libraries print, so the messages get the real output to themselves.
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="ascii")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    order = JobRequest.model_validate(json.load(sys.stdin))
    link = _Link(pipe, order)
    link.send(_attempt(order, link))
    sys.stderr.flush()
    os._exit(0)  # A provider that failed can hang in its teardown.


def _attempt(order: JobRequest, link: _Link) -> Message:
    request = order.caption or order.mask
    assert request is not None
    try:
        with keep.running(on_fail="pass"):
            work(request, lambda: _load(request, order, link), link)
    except Cancelled:
        return Message(outcome="cancelled")
    except Exception as error:
        traceback.print_exc()
        return Message.of_failure(_explained(error))
    return Message(outcome="finished")


def _route(order: JobRequest) -> Route:
    if order.cpu_because:
        return Route(CPU, order.cpu_because)
    # Not `activate`: that would load ZLUDA into a process that must never touch it.
    activation = plan_activation(Host(), order.backend, order.gpu)
    os.environ.update(activation.variables)
    return choose_route(activation.policy)


def _load(request: Request, order: JobRequest, link: _Link) -> Model:
    files = find_model(request.kind, request.model, link)
    graphs = files.main.parent
    if request.kind == "prose":
        read_prose_config(files.folder)
        if files.main.suffix == ".safetensors":
            graphs = converted(files.folder, link)
    route = _route(order)
    # These load onnxruntime, which reads the backend's variables as it starts.
    from impasto.captioning.masker import Masker
    from impasto.captioning.prose import ProseCaptioner
    from impasto.captioning.runtime import Runtime
    from impasto.captioning.tagger import Tagger

    runtime = Runtime(route)
    link.interrupt = runtime.interrupt
    link.progress("Loading the model")
    link.send(Message(provider=runtime.route.provider))
    model: Model
    if not isinstance(request, CaptionRequest):
        model = Masker(runtime, files.main)
    elif request.captioner == "tags":
        model = Tagger(runtime, files.main, request)
    else:
        model = ProseCaptioner(runtime, files.folder, graphs, request)
    # Only now is it known which provider really runs.
    link.route(runtime.route)
    runtime.on_route = link.route
    return model


def _explained(error: Exception) -> Exception:
    if isinstance(error, DamagedModel) and _discard(error.path):
        return ImpastoError(error.cause, "It was thrown away. Try again, to get it anew.")
    if isinstance(error, ImportError):
        cause = f"A package that this needs did not load: {error}."
        return ImpastoError(cause, "Run `impasto setup` to repair it.")
    return error


def _discard(file: Path) -> bool:
    """Only what Impasto itself downloaded or converted."""
    if file.parent.parent == conversions_folder():
        shutil.rmtree(file.parent, ignore_errors=True)
        return True
    return discard_download(file)
