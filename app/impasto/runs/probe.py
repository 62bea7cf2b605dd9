"""Measures what a device can really do, in a child process that is free to crash or hang.

One child serves all checks, since starting torch is slow. When a check kills it, that check has
failed, and a new child goes on with the rest.
"""

import contextlib
import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from impasto import __version__
from impasto.runs.probe_child import COMPILE_SIGN as COMPILE_SIGN
from impasto.runs.probe_child import MARKER as MARKER
from impasto.runs.probe_child import Child
from impasto_backends.activation import Activation, plan_activation
from impasto_backends.diagnosis import OutOfMemory, diagnose, learn_from_failure
from impasto_backends.host import Host
from impasto_backends.policy import KERNEL_PACKAGES, Policy
from impasto_backends.registry import get_backend
from impasto_common.errors import ImpastoError
from impasto_common.files import write_atomically
from impasto_common.progress import SILENT, Reporter

FORMAT = 1
START_TIMEOUT_S = 600.0
CHECK_TIMEOUT_S = 180.0
# Counted from the last sign of compiling.
COMPILE_TIMEOUT_S = 1800.0
COMPILE_STAGE = "Compiling for this card, which takes 15 minutes or more the first time"

_CHECKS = "impasto.engine.probe.checks"
_STAGE = "Testing the device"
_SHAPING_VARIABLES = ("HSA_", "MIOPEN_", "ROCBLAS_", "TORCH_", "PYTORCH_", "DISABLE_ADDMM_")
_PRINT_TORCH_BUILD = (
    "import importlib.util, pathlib;"
    "print(pathlib.Path(importlib.util.find_spec('torch').origin, '..', 'version.py')"
    ".resolve().read_text())"
)
_PRINT_VERSIONS = (
    "import importlib.metadata as m, sys;"
    "[print(name, d.version) for name in sys.argv[1:] for d in m.distributions(name=name)]"
)


@dataclass(frozen=True)
class Check:
    """`target` is "module:function". It is called with the policy as narrowed by the built-in
    checks, then `arguments`; it fails by raising, and may return a line of detail."""

    name: str
    target: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    # It may compile in silence for many minutes, as AITER does at a kernel's first use.
    compiles: bool = False


@dataclass(frozen=True)
class Result:
    passed: bool
    detail: str


@dataclass(frozen=True)
class Measured:
    policy: Policy
    results: dict[str, Result]
    # What was turned off, and why. They are the caller's to show.
    notices: tuple[str, ...]


def measure(
    python: Path,
    backend: str,
    gpu: int | None,
    reporter: Reporter = SILENT,
    extra: Sequence[Check] = (),
) -> Measured:
    """Narrow the backend's policy to what works. Raises ImpastoError if not even fp32 does."""
    return _measure(python, backend, gpu, reporter, extra, afresh=False)


def self_test(python: Path, backend: str, gpu: int | None, reporter: Reporter = SILENT) -> Measured:
    """Measure afresh. A fast kernel that fails is turned off; wrong arithmetic is an error."""
    measured = _measure(python, backend, gpu, reporter, (), afresh=True)
    for dtype in ("bf16", "fp16"):
        if dtype in measured.results and _is_wrong(measured.results[dtype]):
            raise _cannot_compute(dtype, measured.results[dtype])
    return measured


class _TryAgain(Exception):
    """A failure has taught the backend a workaround."""


def _measure(
    python: Path,
    backend: str,
    gpu: int | None,
    reporter: Reporter,
    extra: Sequence[Check],
    afresh: bool,
) -> Measured:
    while True:
        host = Host()
        activation = plan_activation(host, backend, gpu)
        offered, packages = _with_installed_kernels(activation.policy, host, python)
        key = _stack_key(host, python, activation, packages)
        cache = _Cache(host.cache_folder() / "probe" / key, afresh)
        command = [str(python), "-P", "-m", "impasto.engine.probe", json.dumps([backend, gpu])]
        session = _Session(command, offered, cache, reporter)
        with contextlib.suppress(_TryAgain), contextlib.closing(session):
            return session.run_all(extra)


def _with_installed_kernels(policy: Policy, host: Host, python: Path) -> tuple[Policy, str]:
    """The policy less the kernels whose packages are missing, and the versions of the others."""
    wanted = [package for kernel, package in KERNEL_PACKAGES.items() if kernel in policy.attention]
    if not wanted:
        return policy, ""
    versions = host.run(str(python), "-P", "-c", _PRINT_VERSIONS, *wanted, timeout_s=60) or ""
    missing = {*wanted} - {*versions.split()}
    kernels = tuple(name for name in policy.attention if KERNEL_PACKAGES.get(name) not in missing)
    return replace(policy, attention=kernels), versions


def _is_wrong(result: Result) -> bool:
    return result.detail.startswith("WrongNumbers")


def _cannot_compute(dtype: str, result: Result) -> ImpastoError:
    if _is_wrong(result):
        return ImpastoError(
            f"This backend computes wrong numbers in {dtype}: {result.detail.partition(': ')[2]}.",
            "Training on it would give a ruined model. Update the driver, undo any overclocking, "
            "or choose another backend with `impasto setup`.",
        )
    known = diagnose(result.detail)
    return ImpastoError(
        f"A small test model does not run on this backend. {result.detail}",
        known.remedy if known else "Update the driver, or run `impasto setup` for another backend.",
    )


def _stack_key(host: Host, python: Path, activation: Activation, packages: str) -> str:
    """All that a result depends on, other than the check."""
    policy, gpu = activation.policy, activation.gpu
    variables = {**host.environ, **activation.variables}
    plan = get_backend(policy.backend or "cpu").install_plan(host, gpu)
    return _digest(
        __version__,
        host.run(str(python), "-P", "-c", _PRINT_TORCH_BUILD, timeout_s=60) or str(python),
        packages,
        asdict(policy),
        gpu and (gpu.vendor, gpu.arch, gpu.device_id, gpu.uuid or gpu.ordinal, gpu.driver),
        plan.hip_sdk and plan.hip_sdk.version,
        [download.url for download in plan.downloads],
        {name: value for name, value in variables.items() if name.startswith(_SHAPING_VARIABLES)},
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


class _Cache:
    """A file for each result, so that two runs may measure at once."""

    def __init__(self, folder: Path, afresh: bool) -> None:
        self._folder = folder
        if afresh:
            for file in folder.glob("*.json"):
                with contextlib.suppress(OSError):
                    file.unlink()

    def get(self, request: object) -> Result | None:
        with contextlib.suppress(OSError, ValueError):
            match json.loads(self._file(request).read_bytes()):
                case {"format": int(found), "passed": bool(passed), "detail": str(detail)}:
                    return Result(passed, detail) if found == FORMAT else None
        return None

    def put(self, request: object, result: Result) -> None:
        with contextlib.suppress(ImpastoError):
            stored = json.dumps({"format": FORMAT, **asdict(result)})
            write_atomically(self._file(request), stored, durable=False)

    def _file(self, request: object) -> Path:
        return self._folder / f"{_digest(request)}.json"


class _Session:
    def __init__(
        self, command: list[str], policy: Policy, cache: _Cache, reporter: Reporter
    ) -> None:
        self._command, self._policy, self._cache = command, policy, cache
        self._reporter = reporter
        self._child: Child | None = None
        self._results: dict[str, Result] = {}
        self._notices: list[str] = []
        self._total = 0

    def run_all(self, extra: Sequence[Check]) -> Measured:
        """Each check stands on those before it, so that one fault is blamed only once."""
        offered = self._policy
        halves = [dtype for dtype in offered.dtypes if dtype != "fp32"]
        fused = [kernel for kernel in offered.attention if kernel != "math"]
        self._total = 1 + len(halves) + offered.cudnn + len(fused) + offered.graphs + len(extra)

        result = self._run(Check("fp32", f"{_CHECKS}:small_model", {"dtype": "fp32"}), vital=True)
        if not result.passed:
            raise _cannot_compute("fp32", result)
        for dtype in halves:
            remaining = tuple(other for other in self._policy.dtypes if other != dtype)
            self._require(dtype, "small_model", {"dtype": dtype}, dtypes=remaining)
        if offered.cudnn:
            self._require("cudnn", "convolutions", {}, cudnn=False)
        for kernel in fused:
            others = tuple(other for other in self._policy.attention if other != kernel)
            self._require(f"{kernel} attention", "attention", {"kernel": kernel}, attention=others)
        if len({*fused} & {*self._policy.attention}) > 1:
            self._total += 1
            self._rank_attention()
        if offered.graphs:
            self._require("graph capture", "graph_capture", {}, graphs=False)
        for check in extra:
            self._run(check)
        self.close(patience_s=10)
        return Measured(self._policy, self._results, tuple(self._notices))

    def close(self, patience_s: float = 0) -> None:
        if self._child is not None:
            self._child.end(patience_s)
            self._child = None

    def _require(self, name: str, function: str, arguments: dict[str, Any], **without: Any) -> None:
        compiles = arguments.get("kernel") in KERNEL_PACKAGES
        result = self._run(Check(name, f"{_CHECKS}:{function}", arguments, compiles))
        if not result.passed:
            self._policy = replace(self._policy, **without)
            self._notices.append(f"Not using {name}, which failed its test. {result.detail}")

    def _rank_attention(self) -> None:
        """If the timing fails, the backend's order stands."""
        kernels = self._policy.attention
        compiles = any(kernel in KERNEL_PACKAGES for kernel in kernels)
        result = self._run(Check("attention speed", f"{_CHECKS}:attention_speeds", {}, compiles))
        if result.passed:
            order = [entry.split()[0] for entry in result.detail.split(", ")] + ["math"]
            self._policy = replace(self._policy, attention=tuple(sorted(kernels, key=order.index)))

    def _run(self, check: Check, vital: bool = False) -> Result:
        request = {
            "target": check.target,
            "arguments": dict(check.arguments),
            "policy": asdict(self._policy),
        }
        result = self._cache.get(request)
        if result is None:
            result, is_lasting = self._ask_child(request, check.compiles)
            # What stops all training is tried again, since the user may have put it right.
            if result.passed or (is_lasting and not vital):
                self._cache.put(request, result)
        self._results[check.name] = result
        return result

    def _ask_child(self, request: object, compiles: bool) -> tuple[Result, bool]:
        """The result, and whether it would be the same next time."""
        child = self._child or self._start_child()
        child.output.clear()
        child.send(request)
        message = self._await(child, CHECK_TIMEOUT_S)
        has_begun = message["type"] == "running"
        if has_begun:
            message = self._await(child, COMPILE_TIMEOUT_S if compiles else CHECK_TIMEOUT_S)
        if message["type"] == "passed":
            return Result(True, message["detail"]), True
        if message.get("poisoned", True):
            self.close()
        output, exit_code = "\n".join(child.output), message.get("exit_code")
        if learn_from_failure(output, exit_code):
            raise _TryAgain
        is_lasting = has_begun and not isinstance(diagnose(output, exit_code), OutOfMemory)
        return Result(False, message.get("detail") or _how_it_ended(child, message)), is_lasting

    def _start_child(self) -> Child:
        self._child = child = Child(self._command)
        message = self._await(child, START_TIMEOUT_S)
        if message["type"] == "unusable":
            raise ImpastoError(message["cause"], message["remedy"])
        if message["type"] != "ready":
            raise diagnose("\n".join(child.output), message.get("exit_code", 0)) or ImpastoError(
                f"PyTorch did not start. {_how_it_ended(child, message)}",
                f"Run `impasto setup --backend {self._policy.backend}`.",
            )
        return child

    def _await(self, child: Child, timeout_s: float) -> dict[str, Any]:
        if self._policy.compiles_on_first_use:
            timeout_s = COMPILE_TIMEOUT_S
        last_sign, compiled = time.monotonic(), child.compiled
        while time.monotonic() - last_sign < timeout_s:
            if child.compiled:
                self._reporter.progress(COMPILE_STAGE, child.compiled)
            else:
                self._reporter.progress(_STAGE, len(self._results), self._total)
            if message := child.next_message(min(1.0, timeout_s)):
                return message
            if child.compiled > compiled:
                last_sign, compiled = time.monotonic(), child.compiled
        return {"type": "hung", "seconds": timeout_s}


def _how_it_ended(child: Child, message: dict[str, Any]) -> str:
    if message["type"] == "hung":
        return f"It gave no answer in {message['seconds']:g} s."
    # Skips the stack and the module list that Python prints on a crash.
    noise = ("File ", "Extension modules", "Current thread", "Thread 0x", "Fatal Python", "Binary ")
    said = [line for line in list(child.output) if not line.startswith(noise)]
    known = diagnose("\n".join(said), message["exit_code"])
    words = [known.cause] if known else []
    words += [f"Its last words: {said[-1][:300]}"] if said else []
    return " ".join([f"The process died with exit code {message['exit_code']}.", *words])
