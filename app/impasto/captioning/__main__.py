"""The captioning worker process: picks the ONNX execution provider, loads the model and runs it."""

import os
import shutil
import threading
from typing import Any

from wakepy import keep

from impasto.captioning.convert import conversions_folder, converted
from impasto.captioning.fetch import discard_download, find_model
from impasto.captioning.models import DamagedModel, Kind, read_prose_config
from impasto.captioning.request import CaptionRequest, MaskRequest, Request
from impasto.captioning.routing import CPU, Route, choose_route
from impasto.captioning.work import Model, work
from impasto_backends.activation import plan_activation
from impasto_backends.host import Host
from impasto_system.actions import action
from impasto_system.errors import ImpastoError
from impasto_system.worker import Caller, serve


def run(kind: Kind, fields: dict[str, Any], cpu_because: str | None, caller: Caller) -> None:
    request = (MaskRequest if kind == "mask" else CaptionRequest)(**fields)
    try:
        with keep.running(on_fail="pass"):
            work(request, lambda: _load(request, cpu_because, caller), caller)
    except DamagedModel as error:
        # Only what Impasto itself converted or downloaded is deleted.
        if error.path.parent.parent == conversions_folder():
            shutil.rmtree(error.path.parent, ignore_errors=True)
        elif not discard_download(error.path):
            raise
        raise ImpastoError(error.cause, "It was thrown away. Try again, to get it anew.") from error
    except ImportError as error:
        cause = f"A package that this needs did not load: {error}."
        raise ImpastoError(cause, "", action("repair it", "setup")) from error


def _route(request: Request) -> Route:
    # Not `activate`: that would load ZLUDA into a process that must never touch it.
    activation = plan_activation(Host(), request.backend or "cpu", request.gpu)
    os.environ.update(activation.variables)
    return choose_route(activation.policy)


def _load(request: Request, cpu_because: str | None, caller: Caller) -> Model:
    files = find_model(request.kind, request.model, caller)
    graphs = files.main.parent
    if request.kind == "prose":
        read_prose_config(files.folder)
        if files.main.suffix == ".safetensors":
            graphs = converted(files.folder, caller)
    route = Route(CPU, cpu_because) if cpu_because else _route(request)
    # Import late: these load onnxruntime, which reads the backend's environment variables once.
    from impasto.captioning.masker import Masker
    from impasto.captioning.prose import ProseCaptioner
    from impasto.captioning.runtime import Runtime
    from impasto.captioning.tagger import Tagger

    runtime = Runtime(route)
    threading.Thread(target=runtime.interrupt_on, args=(caller.cancelled,), daemon=True).start()
    caller.progress("Loading the model")
    caller.tell("routed", runtime.route.provider)
    model: Model
    if isinstance(request, MaskRequest):
        model = Masker(runtime, files.main)
    elif request.captioner == "tags":
        model = Tagger(runtime, files.main, request)
    else:
        model = ProseCaptioner(runtime, files.folder, graphs, request)
    # Only now is it known which provider really runs.
    runtime.on_route = lambda route: caller.tell("routed", route.provider, route.line)
    runtime.on_route(runtime.route)
    return model


if __name__ == "__main__":
    serve(run=run)
    os._exit(0)  # A provider that failed can hang in its teardown.
