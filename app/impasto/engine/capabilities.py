"""Asks the probe what works on this GPU for this run. It needs no torch: that is in the child."""

import dataclasses
import importlib.metadata
import sys
from pathlib import Path

from impasto.catalog.families import FamilySpec
from impasto.catalog.plan import WeightType
from impasto.runs.probe import Check, measure
from impasto.settings.model import Settings
from impasto_backends.policy import KERNEL_PACKAGES, Policy
from impasto_common.progress import Reporter

_CHECKS = "impasto.engine.memory.checks"


def measure_capabilities(
    promised: Policy,
    backend: str,
    gpu: int | None,
    spec: FamilySpec,
    settings: Settings,
    reporter: Reporter,
) -> tuple[Policy, tuple[WeightType, ...]]:
    """The policy narrowed to what works, and the weight types that have fast 8-bit products."""
    if promised.device == "cpu":
        return promised, ()
    shapes = {
        "family": spec.full_name,
        "side": settings.data.resolution,
        "precision": settings.train.precision,
    }
    kernels = {
        kernel: Check(
            f"{kernel} attention in {spec.title}",
            "impasto.engine.attention_check:check",
            shapes | {"kernel": kernel},
            compiles=kernel in KERNEL_PACKAGES,
        )
        for kernel in promised.attention
        if kernel != "math" and _is_installed(kernel)
    }
    # They pay only in compiled blocks, and have crashed stacks that have no compiler.
    kinds: tuple[WeightType, ...] = ("fp8", "int8") if promised.compile else ()
    products = {
        kind: Check(f"{kind} products", f"{_CHECKS}:check_products", {"kind": kind})
        for kind in kinds
    }
    compiler = [Check("compiler", f"{_CHECKS}:check_compiler", {})] if promised.compile else []
    checks = [*kernels.values(), *compiler, *products.values()]
    measured = measure(Path(sys.executable), backend, gpu, reporter, checks)
    for notice in measured.notices:
        reporter.notice(notice)
    failed = {check.name for check in checks if not measured.results[check.name].passed}
    bad_kernels = {kernel for kernel, check in kernels.items() if check.name in failed}
    policy = dataclasses.replace(
        measured.policy,
        attention=tuple(name for name in measured.policy.attention if name not in bad_kernels),
        compile=measured.policy.compile and "compiler" not in failed,
    )
    return policy, tuple(kind for kind, check in products.items() if check.name not in failed)


def _is_installed(kernel: str) -> bool:
    package = KERNEL_PACKAGES.get(kernel)
    return package is None or any(importlib.metadata.distributions(name=package))
