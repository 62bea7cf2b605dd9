"""Measures what a device can really do, in a child process that is free to crash or hang.

One child serves all checks, since starting torch is slow. When a check kills it, that check has
failed, and a new child goes on with the rest.
"""

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from impasto.machine.probe_cache import ProbeCache, Result, cache_for
from impasto.machine.probe_child import COMPILE_SIGN as COMPILE_SIGN
from impasto.machine.probe_child import MARKER as MARKER
from impasto.machine.probe_child import Child
from impasto_backends.activation import plan_activation
from impasto_backends.diagnosis import OutOfMemory, diagnose, learn_from_failure
from impasto_backends.host import Host
from impasto_backends.policy import KERNEL_PACKAGES, Policy
from impasto_system.errors import ImpastoError
from impasto_system.progress import SILENT, Reporter

Answer = TypeVar("Answer")
START_TIMEOUT_S = 600.0
CHECK_TIMEOUT_S = 180.0
# Counted from the last sign of compiling.
COMPILE_TIMEOUT_S = 1800.0
COMPILE_STAGE = "Compiling for this card, which takes 15 minutes or more the first time"
# How the detail begins when a check could not use the files that it was given.
BAD_INPUT = "BadInput"

_CHECKS = "impasto.engine.probe.checks"
_STAGE = "Testing the device"
_HUNG = "It gave no answer"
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
    # For one that may be silent for longer than most, as AITER is at a kernel's first use.
    timeout_s: float | None = None
    # What the cached result depends on, if that is not the arguments.
    key: object = None


@dataclass(frozen=True)
class Measured:
    policy: Policy
    results: dict[str, Result]
    # What was turned off, and why. They are the caller's to show.
    notices: tuple[str, ...]


def probing(
    python: Path,
    backend: str,
    gpu: int | None,
    reporter: Reporter,
    ask: Callable[["Probe"], Answer],
    afresh: bool = False,
) -> tuple[Answer, Measured]:
    """Narrow the backend's policy to what works, and then let `ask` run its own checks.

    It may be called again, if a failure teaches the backend a workaround. Raises ImpastoError if
    not even fp32 works.
    """
    while True:
        host = Host()
        activation = plan_activation(host, backend, gpu)
        offered, packages = _with_installed_kernels(activation.policy, host, python)
        cache = cache_for(host, python, activation, packages)
        if afresh:
            cache.clear()
        command = [str(python), "-P", "-m", "impasto.engine.probe", json.dumps([backend, gpu])]
        probe = Probe(command, offered, cache, reporter)
        with contextlib.suppress(_TryAgain), contextlib.closing(probe):
            probe.check_the_basics()
            answer = ask(probe)
            probe.close(patience_s=10)
            return answer, Measured(probe.policy, probe.results, tuple(probe.notices))


def self_test(python: Path, backend: str, gpu: int | None, reporter: Reporter = SILENT) -> Measured:
    """Measure afresh. A fast kernel that fails is turned off; wrong arithmetic is an error."""
    return probing(python, backend, gpu, reporter, require_sound_stack, afresh=True)[1]


def require_sound_stack(probe: "Probe") -> None:
    """Raise ImpastoError for wrong arithmetic, or for libraries that cannot train together."""
    for dtype in ("bf16", "fp16"):
        if dtype in probe.results and _is_wrong(probe.results[dtype]):
            raise _cannot_compute(dtype, probe.results[dtype])
    target = "impasto.engine.probe.libraries:train_one_step"
    result = probe.run(Check("training step", target, timeout_s=START_TIMEOUT_S), vital=True)
    if not result.passed:
        known = diagnose(result.detail)
        raise ImpastoError(
            f"The installed libraries cannot train a tiny model. {result.detail}",
            known.remedy if known else "Run `impasto setup --repair`.",
        )


class _TryAgain(Exception):
    """A failure has taught the backend a workaround."""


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


class Probe:
    """Runs checks in a child, which is started only if the cache lacks a result."""

    def __init__(
        self, command: list[str], policy: Policy, cache: ProbeCache, reporter: Reporter
    ) -> None:
        self._command, self._reporter = command, reporter
        self.policy, self.cache = policy, cache
        self.results: dict[str, Result] = {}
        # What was turned off, and why.
        self.notices: list[str] = []
        self._child: Child | None = None
        self._total = 0

    def check_the_basics(self) -> None:
        """Narrow `policy`. Each check stands on those before it, so a fault is blamed once."""
        offered = self.policy
        halves = [dtype for dtype in offered.dtypes if dtype != "fp32"]
        fused = [kernel for kernel in offered.attention if kernel != "math"]
        # Most callers add about as many as these last four.
        self._total = 1 + len(halves) + offered.cudnn + len(fused) + offered.graphs + 4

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
        request = {
            "target": check.target,
            "arguments": dict(check.arguments),
            "policy": asdict(policy or self.policy),
        }
        question = request | {"arguments": check.key or request["arguments"]}
        result = self.cache.get(question)
        if result is None:
            result = self._ask_child(request, check.timeout_s or CHECK_TIMEOUT_S)
            if result.detail.startswith(_HUNG):
                # A busy machine can be slow once. A kernel that hangs does so every time.
                has_hung_before = self.cache.get(("hung", question)) is not None
                self.cache.put(("hung", question), result)
                result = replace(result, is_conclusive=has_hung_before)
            # What stops all training is tried again, since the user may have put it right.
            if result.passed or (result.is_conclusive and not vital):
                self.cache.put(question, result)
        self.results[check.name] = result
        return result

    def close(self, patience_s: float = 0) -> None:
        if self._child is not None:
            self._child.end(patience_s)
            self._child = None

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

    def _ask_child(self, request: object, timeout_s: float) -> Result:
        child = self._child or self._start_child()
        child.output.clear()
        child.send(request)
        message = self._await(child, CHECK_TIMEOUT_S)
        has_begun = message["type"] == "running"
        if has_begun:
            message = self._await(child, timeout_s)
        if message["type"] == "passed":
            return Result(True, message["detail"])
        if message.get("poisoned", True):
            self.close()
        output, exit_code = "\n".join(child.output), message.get("exit_code")
        if learn_from_failure(output, exit_code):
            raise _TryAgain
        is_lasting = has_begun and not isinstance(diagnose(output, exit_code), OutOfMemory)
        detail = message.get("detail") or _how_it_ended(child, message)
        is_blameless = message.get("blameless") or detail.startswith(BAD_INPUT)
        return Result(False, detail, is_lasting and not is_blameless)

    def _start_child(self) -> Child:
        self._child = child = Child(self._command)
        message = self._await(child, START_TIMEOUT_S)
        if message["type"] == "unusable":
            raise ImpastoError(message["cause"], message["remedy"])
        if message["type"] != "ready":
            raise diagnose("\n".join(child.output), message.get("exit_code", 0)) or ImpastoError(
                f"PyTorch did not start. {_how_it_ended(child, message)}",
                f"Run `impasto setup --backend {self.policy.backend}`.",
            )
        return child

    def _await(self, child: Child, timeout_s: float) -> dict[str, Any]:
        if self.policy.compiles_on_first_use:
            timeout_s = COMPILE_TIMEOUT_S
        last_sign, compiled = time.monotonic(), child.compiled
        while time.monotonic() - last_sign < timeout_s:
            if child.compiled:
                self._reporter.progress(COMPILE_STAGE, child.compiled)
            else:
                done = len(self.results)
                self._reporter.progress(_STAGE, done, max(self._total, done + 1))
            if message := child.next_message(min(1.0, timeout_s)):
                return message
            if child.compiled > compiled:
                last_sign, compiled = time.monotonic(), child.compiled
        return {"type": "hung", "seconds": timeout_s}


def _how_it_ended(child: Child, message: dict[str, Any]) -> str:
    if message["type"] == "hung":
        return f"{_HUNG} in {message['seconds']:g} s."
    # Skips the stack and the module list that Python prints on a crash.
    noise = ("File ", "Extension modules", "Current thread", "Thread 0x", "Fatal Python", "Binary ")
    said = [line for line in list(child.output) if not line.startswith(noise)]
    known = diagnose("\n".join(said), message["exit_code"])
    words = [known.cause] if known else []
    words += [f"Its last words: {said[-1][:300]}"] if said else []
    return " ".join([f"The process died with exit code {message['exit_code']}.", *words])
