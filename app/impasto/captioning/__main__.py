"""The captioning worker process: loads a model on onnxruntime, or finds its server, and runs it."""

import os
import threading
from typing import Any

from impasto.captioning.convert import converted
from impasto.captioning.destination import Destination
from impasto.captioning.fetch import find_model
from impasto.captioning.models import Kind, read_prose_config
from impasto.captioning.request import Assignment, CaptionRequest, MaskRequest, Request
from impasto.captioning.routing import CPU, Route, choose_route
from impasto.captioning.server import ServerDescriber
from impasto.captioning.work import Loaded
from impasto.captioning.worker import run_job
from impasto.captioning.writer import Writer
from impasto_backends.activation import plan_activation
from impasto_backends.host import Host
from impasto_system.worker import Caller, serve


def run(kind: Kind, fields: dict[str, Any], assigned: dict[str, Any], caller: Caller) -> None:
    request = (MaskRequest if kind == "mask" else CaptionRequest)(**fields)
    run_job(request, lambda: _load(request, Assignment(**assigned), caller), caller)


def _load(request: Request, assignment: Assignment, caller: Caller) -> Loaded:
    if not (isinstance(request, CaptionRequest) and request.server):
        return _load_onnx(request, assignment, caller)
    destination = Destination.of(request.server, request.model)
    caller.progress("Testing the server")
    describer = ServerDescriber(destination, assignment.key, request.may_upload, caller)
    caller.tell("routed", CPU, f"Running {describer.title}. {describer.destination.line}")
    return Writer(describer, request, caller)


def _route(request: Request) -> Route:
    # Not `activate`: that would load ZLUDA into a process that must never touch it.
    activation = plan_activation(Host(), request.backend or "cpu", request.gpu)
    os.environ.update(activation.variables)
    return choose_route(activation.policy)


def _load_onnx(request: Request, assignment: Assignment, caller: Caller) -> Loaded:
    files, cpu_because = find_model(request.kind, assignment.model, caller), assignment.cpu_because
    graphs = files.main.parent
    if request.kind == "prose":
        read_prose_config(files.folder)
        if files.main.suffix == ".safetensors":
            graphs = converted(files.folder, caller)
    route = Route(CPU, cpu_because) if cpu_because else _route(request)
    # Import late: these load onnxruntime, which reads the backend's environment variables once.
    from impasto.captioning.masker import Masker
    from impasto.captioning.prose import OnnxDescriber
    from impasto.captioning.runtime import Runtime
    from impasto.captioning.tagger import Tagger

    runtime = Runtime(route)
    threading.Thread(target=runtime.interrupt_on, args=(caller.cancelled,), daemon=True).start()
    caller.progress("Loading the model")
    caller.tell("routed", runtime.route.provider)
    model: Loaded
    if isinstance(request, MaskRequest):
        model = Masker(runtime, files.main)
    elif request.captioner == "tags":
        model = Tagger(runtime, files.main, request)
    else:
        describer = OnnxDescriber(runtime, files.folder, graphs, assignment.title)
        model = Writer(describer, request, caller)
    # Only now is it known which provider really runs.
    runtime.on_route = lambda route: caller.tell("routed", route.provider, route.line)
    runtime.on_route(runtime.route)
    return model


if __name__ == "__main__":
    serve(run=run)
    os._exit(0)  # A provider that failed can hang in its teardown.
