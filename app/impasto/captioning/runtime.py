"""Runs ONNX graphs on the chosen provider, and moves them to the CPU if that one fails."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import psutil
from numpy.typing import NDArray

from impasto.captioning.models import DamagedModel
from impasto.captioning.routing import CPU, CUDA, Route
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Cancelled

Array = NDArray[Any]

_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
_DAMAGE = re.compile(r"protobuf|No graph|ModelProto|external|file_size|NO_SUCHFILE", re.IGNORECASE)
_NO_MEMORY = re.compile(r"bad.alloc|failed to allocate|out of memory", re.IGNORECASE)
_FATAL_ONLY = 4


class Port(NamedTuple):
    """An input or output of a graph. A size that may vary is None."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}, {' x '.join(str(n or 'any') for n in self.shape)})"


class Runtime:
    """A job's ONNX sessions, all on one provider. `on_route` is called when that changes."""

    def __init__(self, route: Route) -> None:
        # Older Windows builds ignore the environment variable that turns telemetry off.
        onnxruntime.disable_telemetry_events()
        self.route = route
        self.on_route: Callable[[Route], None] = lambda _: None
        self._sessions: dict[Path, Any] = {}
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY
        if route.provider not in onnxruntime.get_available_providers():
            self._move_to_cpu(f"this build of onnxruntime has no {route.provider}")

    def load(self, path: Path) -> "Graph":
        session = self._session(path)
        return Graph(self, path, _ports(session.get_inputs()), _ports(session.get_outputs()))

    def run(self, path: Path, feed: Mapping[str, Array]) -> list[Array]:
        session = self._session(path)
        try:
            return list(session.run(None, feed, self._run_options))
        except Exception as error:  # onnxruntime's errors share no base class.
            if self._run_options.terminate:
                raise Cancelled from None
            if self.route.provider == CPU:
                raise _explained(path, error) from error
            self._move_to_cpu(f"{self.route.provider} failed in mid-job: {_gist(error)}")
        del session
        return self.run(path, feed)

    def interrupt_on(self, cancelled: threading.Event) -> None:
        """Wait for the event. Then the run in progress, and every later one, raises `Cancelled`."""
        cancelled.wait()
        self._run_options.terminate = True

    def _session(self, path: Path) -> Any:
        if path in self._sessions:
            return self._sessions[path]
        provider = self.route.provider
        try:
            session = _open(path, provider)
        except Exception as error:
            if provider == CPU:
                raise _explained(path, error) from error
            self._move_to_cpu(f"{provider} did not start: {_gist(error)}")
            return self._session(path)
        # If a provider's libraries are missing, onnxruntime only warns and uses the CPU.
        if session.get_providers()[0] != provider:
            self._move_to_cpu(f"{provider} could not load its libraries")
        self._sessions[path] = session
        return session

    def _move_to_cpu(self, reason: str) -> None:
        self._sessions.clear()
        self.route = Route(CPU, reason)
        self.on_route(self.route)


class Graph(NamedTuple):
    runtime: Runtime
    path: Path
    inputs: list[Port]
    outputs: list[Port]

    def run(self, values: Mapping[str, Array]) -> list[Array]:
        """Run the graph on those of `values` that it has inputs for, cast to their dtypes."""
        feed = {port.name: np.asarray(values[port.name], port.dtype) for port in self.inputs}
        return self.runtime.run(self.path, feed)

    def run_on(self, value: Array) -> Array:
        """Return the first output of a graph that has one input."""
        return self.run({self.inputs[0].name: value})[0]

    def picture_shape(self) -> tuple[int | None, ...]:
        """Return the shape of the graph's input, or () unless it takes just one float tensor."""
        is_picture = len(self.inputs) == 1 and "float" in self.inputs[0].dtype
        return self.inputs[0].shape if is_picture else ()

    def takes(self) -> str:
        return f"{self.path.name} takes {', '.join(map(str, self.inputs[:4])) or 'nothing'}"


def _open(path: Path, provider: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = _threads()
    # Threads that spin while they wait starve each other whenever a core is busy.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if provider == CUDA:
        onnxruntime.preload_dlls()  # Loads the CUDA libraries that came with torch.
    providers = list(dict.fromkeys([provider, CPU]))
    # Turn off onnxruntime's silent CPU fallback. Older releases know only `disable_fallback`.
    session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    session.disable_fallback()
    return session


def _threads() -> int:
    # Left alone, onnxruntime counts cores that this process may not use, and pins to them.
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return min(max(cores, 2), allowed)


def _ports(nodes: list[Any]) -> list[Port]:
    return [
        Port(
            node.name,
            _TYPES.get(node.type, node.type.removeprefix("tensor(").removesuffix(")")),
            tuple(size if isinstance(size, int) else None for size in node.shape),
        )
        for node in nodes
    ]


def _explained(path: Path, error: Exception) -> ImpastoError:
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        cause = f"There is not enough free memory to run {path}."
        return ImpastoError(cause, "Close other programs, or choose a smaller model.")
    if _DAMAGE.search(str(error).replace(str(path), "")):
        return DamagedModel(path)
    return Refused(f"onnxruntime cannot run {path}: {_gist(error)}.", "Choose another model.")


def _gist(error: Exception) -> str:
    """Extract the CUDA or HIP message from an onnxruntime error, or else shorten the error."""
    text = " ".join(str(error).split()) or type(error).__name__
    if vendors := re.search(r"\b(?:CU[A-Z]+|HIP) failure[^;]*", text):
        text = vendors[0]
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)[:200].rstrip(" .")
