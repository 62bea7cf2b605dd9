"""Measures what a device can really do, in a worker that is free to crash or hang.

One worker serves all checks, since starting torch is slow. When a check kills it, that check has
failed, and a new worker goes on with the rest.
"""

import contextlib
import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from impasto.machine.probe_cache import ProbeCache, Result, cache_for
from impasto_backends.activation import plan_activation
from impasto_backends.diagnosis import OutOfMemory, diagnose, learn_from_failure
from impasto_backends.host import Host
from impasto_backends.policy import KERNEL_PACKAGES, Policy
from impasto_system.actions import Action, action
from impasto_system.errors import ImpastoError
from impasto_system.progress import SILENT, Reporter
from impasto_system.worker import Worker, WorkerFailed, WorkerHung

Answer = TypeVar("Answer")
START_TIMEOUT_S = 600.0
CHECK_TIMEOUT_S = 180.0
# ZLUDA prints COMPILE_SIGN while it compiles, and each such line restarts this timeout.
COMPILE_TIMEOUT_S = 1800.0
COMPILE_SIGN = "Compilation is in progress"
COMPILE_STAGE = "Compiling for this card, which takes 15 minutes or more the first time"
OTHER_BACKEND = action("choose another backend", "setup")

_CHECKS = "impasto.engine.probe.checks"
_PRINT_VERSIONS = (
    "import importlib.metadata as m, sys;"
    "[print(name, d.version) for name in sys.argv[1:] for d in m.distributions(name=name)]"
)
# The stack and the module list that Python prints on a crash.
_NOISE = ("File ", "Extension modules", "Current thread", "Thread 0x", "Fatal Python", "Binary ")


@dataclass(frozen=True)
class Check:
    name: str
    # A "module:function" that takes a policy and then `arguments`. It fails by raising, and may
    # return a line of detail.
    target: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    # For a check that may be silent for longer than usual, as AITER is at a kernel's first use.
    timeout_s: float | None = None
    # What the cached result depends on, if that is not the arguments.
    key: object = None


class _TryAgain(Exception):
    """A failure has turned on a backend workaround, so the probe must start over."""


class _Child:
    """A worker process with torch on the device, and the tail of its output."""

    def __init__(self, python: Path, report: Callable[[int], None]) -> None:
        self._report = report
        self._lines: deque[str] = deque(maxlen=80)
        self._compiles = 0
        with contextlib.ExitStack() as stack:
            # Unlike a second pipe, a file has all of a check's output once its result is here.
            scratch = tempfile.TemporaryDirectory(prefix="impasto-", ignore_cleanup_errors=True)
            path = Path(stack.enter_context(scratch), "probe.log")
            with path.open("wb") as log:
                self.worker = Worker.under(python, "impasto.engine.probe", log=log, detached=False)
            self._log = stack.enter_context(path.open("rb"))
            self._files = stack.pop_all()

    def call(self, function: str, *arguments: object, timeout_s: float) -> Any:
        self._lines.clear()
        try:
            return self.worker.call(function, *arguments, timeout_s=timeout_s, on_wait=self._watch)
        finally:
            self._read_log()

    @property
    def output(self) -> str:
        return "\n".join(self._lines)

    def explain(self, failure: WorkerFailed) -> str:
        """Say how a call ended, and for a crash also why."""
        if failure.exit_code is None:
            return failure.cause
        said = [line for line in self._lines if not line.startswith(_NOISE)]
        sentences = [failure.cause]
        if known := diagnose("\n".join(said), failure.exit_code):
            sentences.append(known.cause)
        if said:
            sentences.append(f"Its last words: {said[-1][:300]}")
        return " ".join(sentences)

    def close(self, patience_s: float) -> None:
        self.worker.close(patience_s)
        self._files.close()

    def _watch(self) -> None:
        self._read_log()
        self._report(self._compiles)

    def _read_log(self) -> None:
        for line in self._log.read().decode("utf-8", "replace").splitlines():
            if COMPILE_SIGN in line:
                self._compiles += 1
                self.worker.keep_waiting()
            elif line.strip():
                self._lines.append(line.strip())


@dataclass
class Probe:
    """Runs checks in a worker, which is started only if the cache lacks a result."""

    python: Path
    backend: str
    gpu: int | None
    # Narrowed by each of the basic checks that fails.
    policy: Policy
    cache: ProbeCache
    reporter: Reporter
    results: dict[str, Result] = field(default_factory=dict)
    # What was turned off, and why. The caller shows these.
    notices: list[str] = field(default_factory=list)
    _child: _Child | None = None
    _expected_checks: int = 0

    def check_the_basics(self) -> None:
        """Narrow `policy`. Later checks use the narrowed one, so each fault is blamed once."""
        offered = self.policy
        halves = [dtype for dtype in offered.dtypes if dtype != "fp32"]
        fused = [kernel for kernel in offered.attention if kernel != "math"]
        # The total is only for progress. Most callers add about four checks of their own.
        self._expected_checks = 1 + len(halves) + offered.cudnn + len(fused) + offered.graphs + 4

        result = self.run(Check("fp32", f"{_CHECKS}:small_model", {"dtype": "fp32"}), vital=True)
        if not result.passed:
            raise _cannot_compute("fp32", result)
        for dtype in halves:
            remaining = tuple(other for other in self.policy.dtypes if other != dtype)
            self._require(dtype, "small_model", {"dtype": dtype}, dtypes=remaining)
        if offered.cudnn:
            self._require("cudnn", "convolutions", {}, cudnn=False)
        for kernel in fused:
            others = tuple(other for other in self.policy.attention if other != kernel)
            self._require(f"{kernel} attention", "attention", {"kernel": kernel}, attention=others)
        if len({*fused} & {*self.policy.attention}) > 1:
            self._rank_attention()
        if offered.graphs:
            self._require("graph capture", "graph_capture", {}, graphs=False)

    def run(self, check: Check, policy: Policy | None = None, vital: bool = False) -> Result:
        """Run a check under `policy`, or else under the narrowed one."""
        policy = policy or self.policy
        key = check.target, check.key or dict(check.arguments), asdict(policy)
        if (result := self.cache.get(key)) is None:
            result = self._run_in_child(check, policy)
            if result.kind == "hung":
                # A busy machine can be slow once. A kernel that hangs does so every time.
                result = replace(result, is_conclusive=self.cache.get(("hung", key)) is not None)
                self.cache.put(("hung", key), result)
            # A failed vital check is not cached, since the user may fix its cause.
            if result.passed or (result.is_conclusive and not vital):
                self.cache.put(key, result)
        self.results[check.name] = result
        return result

    def close(self, patience_s: float = 0) -> None:
        if child := self._child:
            self._child = None
            child.close(patience_s)

    def _require(self, name: str, function: str, arguments: dict[str, Any], **without: Any) -> None:
        timeout_s = COMPILE_TIMEOUT_S if arguments.get("kernel") in KERNEL_PACKAGES else None
        result = self.run(Check(name, f"{_CHECKS}:{function}", arguments, timeout_s))
        if not result.passed:
            self.policy = replace(self.policy, **without)
            self.notices.append(f"Not using {name}, which failed its test. {result.detail}")

    def _rank_attention(self) -> None:
        """Order the kernels by speed. If the timing fails, the backend's order stands."""
        kernels = self.policy.attention
        timeout_s = COMPILE_TIMEOUT_S if KERNEL_PACKAGES.keys() & kernels else None
        result = self.run(Check("attention speed", f"{_CHECKS}:attention_speeds", {}, timeout_s))
        if result.passed:
            order = [entry.split()[0] for entry in result.detail.split(", ")] + ["math"]
            self.policy = replace(self.policy, attention=tuple(sorted(kernels, key=order.index)))

    def _run_in_child(self, check: Check, policy: Policy) -> Result:
        child, exit_code = self._running_child(), None
        call = "check", check.target, dict(check.arguments), asdict(policy)
        try:
            fields, is_usable = child.call(*call, timeout_s=self._timeout(check.timeout_s))
            result = Result(**fields)
        except WorkerFailed as failure:
            exit_code, is_usable = failure.exit_code, False
            has_hung = isinstance(failure, WorkerHung)
            result = Result("hung" if has_hung else "failed", child.explain(failure))
        if not is_usable:
            self.close()
        if not result.passed and learn_from_failure(child.output, exit_code):
            raise _TryAgain
        if not result.passed and isinstance(diagnose(child.output, exit_code), OutOfMemory):
            return replace(result, is_conclusive=False)
        return result

    def _running_child(self) -> _Child:
        if self._child and self._child.worker.takes_calls:
            return self._child
        self.close()
        self._child = child = _Child(self.python, self._report)
        try:
            child.call("start", self.backend, self.gpu, timeout_s=self._timeout(START_TIMEOUT_S))
        except WorkerFailed as failure:
            repair = action("repair it", "setup", "--backend", self.backend)
            unknown = ImpastoError(f"PyTorch did not start. {child.explain(failure)}", "", repair)
            raise diagnose(child.output, failure.exit_code or 0) or unknown from failure
        return child

    def _timeout(self, usual_s: float | None) -> float:
        if self.policy.compiles_on_first_use:
            return COMPILE_TIMEOUT_S
        return usual_s or CHECK_TIMEOUT_S

    def _report(self, compiles: int) -> None:
        if compiles:
            self.reporter.progress(COMPILE_STAGE, compiles)
        else:
            done = len(self.results)
            self.reporter.progress("Testing the device", done, max(self._expected_checks, done + 1))


def probing(
    python: Path,
    backend: str,
    gpu: int | None,
    reporter: Reporter,
    ask: Callable[[Probe], Answer],
    afresh: bool = False,
) -> tuple[Answer, Probe]:
    """Narrow the backend's policy to what works, and then let `ask` run its own checks.

    `ask` is called again if a failure turns on a backend workaround. Raises ImpastoError if not
    even fp32 works.
    """
    while True:
        host = Host()
        activation = plan_activation(host, backend, gpu)
        offered, packages = _with_installed_kernels(activation.policy, host, python)
        cache = cache_for(host, python, activation, packages)
        if afresh:
            cache.clear()
        probe = Probe(python, backend, gpu, offered, cache, reporter)
        try:
            probe.check_the_basics()
            answer = ask(probe)
            probe.close(patience_s=10)
            return answer, probe
        except _TryAgain:
            continue
        finally:
            probe.close()


def self_test(python: Path, backend: str, gpu: int | None, reporter: Reporter = SILENT) -> Probe:
    """Measure afresh. A fast kernel that fails is turned off; wrong arithmetic is an error."""
    _, probe = probing(python, backend, gpu, reporter, require_sound_stack, afresh=True)
    return probe


def require_sound_stack(probe: Probe) -> None:
    """Raise ImpastoError for wrong arithmetic, or for libraries that cannot train together."""
    for dtype in ("bf16", "fp16"):
        if dtype in probe.results and probe.results[dtype].kind == "wrong numbers":
            raise _cannot_compute(dtype, probe.results[dtype])
    target = "impasto.engine.probe.libraries:train_one_step"
    result = probe.run(Check("training step", target, timeout_s=START_TIMEOUT_S), vital=True)
    if not result.passed:
        repair = action("install them anew", "setup", "--repair")
        raise _diagnosed("The installed libraries cannot train a tiny model.", result, "", repair)


def _with_installed_kernels(policy: Policy, host: Host, python: Path) -> tuple[Policy, str]:
    """Drop attention kernels whose packages are missing. Also return the installed versions."""
    wanted = [package for kernel, package in KERNEL_PACKAGES.items() if kernel in policy.attention]
    if not wanted:
        return policy, ""
    versions = host.run(str(python), "-P", "-c", _PRINT_VERSIONS, *wanted, timeout_s=60) or ""
    missing = {*wanted} - {*versions.split()}
    kernels = tuple(name for name in policy.attention if KERNEL_PACKAGES.get(name) not in missing)
    return replace(policy, attention=kernels), versions


def _cannot_compute(dtype: str, result: Result) -> ImpastoError:
    if result.kind == "wrong numbers":
        cause = f"This backend computes wrong numbers in {dtype}, which would ruin a model."
        advice = "Update the driver, and undo any overclocking."
        return ImpastoError(f"{cause} {result.detail}", advice, OTHER_BACKEND)
    cause = "A small test model does not run on this backend."
    return _diagnosed(cause, result, "Update the driver.", OTHER_BACKEND)


def _diagnosed(cause: str, result: Result, advice: str, *actions: Action) -> ImpastoError:
    """Make an error, using the known remedy for this failure if any, or else the given advice."""
    if known := diagnose(result.detail):
        advice, actions = known.advice, known.actions
    return ImpastoError(f"{cause} {result.detail}", advice, *actions)
