"""Chooses how to run on this device. It needs no torch, since the probe runs in a child."""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from impasto.catalog.families import FamilySpec
from impasto.runs.probe import Check, measure
from impasto.settings.model import Settings
from impasto_backends.policy import AttentionKernel, Dtype, Policy
from impasto_common.progress import Reporter

Option = TypeVar("Option", bound=str)


@dataclass(frozen=True, kw_only=True)
class Plan:
    precision: Dtype
    attention: AttentionKernel
    # The share of blocks that are recomputed.
    recompute: float
    graph: bool


def measured_policy(
    promised: Policy,
    backend: str,
    gpu: int | None,
    spec: FamilySpec,
    settings: Settings,
    reporter: Reporter,
) -> Policy:
    """What works on this GPU, with each fused attention kernel tried on the family's shapes."""
    if promised.device == "cpu":
        return promised
    checks = {
        kernel: Check(
            f"{kernel} attention in {spec.title}",
            "impasto.engine.attention_check:check",
            {
                "family": spec.name,
                "kernel": kernel,
                "side": settings.data.resolution,
                "precision": settings.train.precision,
            },
        )
        for kernel in promised.attention
        if kernel != "math"
    }
    measured = measure(Path(sys.executable), backend, gpu, reporter, list(checks.values()))
    for notice in measured.notices:
        reporter.notice(notice)
    failed = {kernel for kernel, check in checks.items() if not measured.results[check.name].passed}
    kernels = tuple(kernel for kernel in measured.policy.attention if kernel not in failed)
    return dataclasses.replace(measured.policy, attention=kernels)


def choose_plan(settings: Settings, policy: Policy, reporter: Reporter) -> Plan:
    """An option that the device lacks is replaced, with a notice."""
    memory = settings.memory
    if memory.graph and not policy.graphs:
        reporter.notice("memory.graph is off: graphs do not work on this device.")
    return Plan(
        precision=_pick("train.precision", settings.train.precision, policy.dtypes, reporter),
        attention=_pick("memory.attention", memory.attention, policy.attention, reporter),
        recompute=1.0 if memory.recompute is None else memory.recompute,
        graph=policy.graphs and memory.graph is not False,
    )


def _pick(
    key: str, asked: Option | None, working: tuple[Option, ...], reporter: Reporter
) -> Option:
    if asked is not None and asked in working:
        return asked
    if asked is not None:
        reporter.notice(f"{key} is {working[0]}: {asked} does not work on this device.")
    return working[0]
