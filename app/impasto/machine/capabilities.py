"""Finds the fastest settings under which a GPU computes a model family correctly.

The probe's small model can pass on drivers that get real layers wrong. So a few of the family's
own blocks, and its VAE, are compared with the CPU, and each failure falls back to a safer path.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from impasto.machine.probe import COMPILE_TIMEOUT_S, OTHER_BACKEND, Check, Probe, probing
from impasto.machine.probe_cache import ProbeCache, Result
from impasto.models.folder import ModelFolder
from impasto.models.specs import FamilySpec
from impasto.planning.plan import VaeRoute, WeightType
from impasto.planning.planner import usable_dtypes
from impasto.settings.schema import Settings
from impasto_backends.activation import plan_activation
from impasto_backends.host import Host
from impasto_backends.policy import KERNEL_PACKAGES, AttentionKernel, Policy
from impasto_system.actions import action
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_CHECKS = "impasto.engine.probe.speed"
_REAL_WORK = "impasto.engine.probe.real_work"
# Generous, since the first such check imports diffusers, and MIOpen compiles each convolution.
_REAL_WORK_TIMEOUT_S = 600.0
_VAE_ROUTES: tuple[VaeRoute, ...] = get_args(VaeRoute)
_VAE_WORDS = {
    "usual": "",
    "fp32": " in fp32",
    "plain": " in fp32 with plain kernels",
    "cpu": " on the CPU, which is slow",
}


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    policy: Policy
    # The quantized weight types whose 8-bit matmuls work, and are faster.
    products: tuple[WeightType, ...] = ()
    vae: VaeRoute = "usual"
    cache: ProbeCache | None = None

    def distrust_graphs(self, spec: FamilySpec, why: str) -> None:
        """Keep CUDA graphs off for this family, until the driver or torch changes."""
        if self.cache:
            self.cache.put(_replay_of(spec), Result("failed", why))


def measure_capabilities(
    python: Path,
    backend: str,
    gpu: int | None,
    model: ModelFolder,
    settings: Settings,
    reporter: Reporter,
) -> Capabilities:
    """Narrow the backend's policy, with a notice for each fast path that is lost.

    Raises ImpastoError if no path gives correct results.
    """
    if backend == "cpu":
        # The CPU is the reference for every other backend, so there is nothing to check.
        return Capabilities(policy=plan_activation(Host(), backend, gpu).policy)
    capabilities, measured = probing(
        python, backend, gpu, reporter, lambda probe: check_model(probe, model, settings)
    )
    for notice in measured.notices:
        reporter.notice(notice)
    return capabilities


def check_model(probe: Probe, model: ModelFolder, settings: Settings) -> Capabilities:
    """Test the model's blocks and VAE, torch.compile and the 8-bit matmuls on the GPU."""
    spec = model.spec
    policy = _for_blocks(probe, spec, settings)
    if policy.graphs and (replay := probe.cache.get(_replay_of(spec))):
        probe.notices.append(f"Not using graph capture, so steps will be slower. {replay.detail}")
        policy = replace(policy, graphs=False)
    if policy.compile and settings.memory.compile is not False:
        compiler = probe.run(Check("compiler", f"{_CHECKS}:check_compiler"))
        if not compiler.passed:
            probe.notices.append(f"Not compiling, so steps will be slower. {compiler.detail}")
            policy = replace(policy, compile=False)
    return Capabilities(
        policy=policy,
        # 8-bit matmuls pay only in compiled blocks, and have crashed backends with no compiler.
        products=tuple(_fast_products(probe)) if policy.compile else (),
        vae=_vae_route(probe, policy, model, settings),
        cache=probe.cache,
    )


def _replay_of(spec: FamilySpec) -> tuple[str, str]:
    return "graph replay", spec.full_name


def _for_blocks(probe: Probe, spec: FamilySpec, settings: Settings) -> Policy:
    """Return the first policy under which the family's blocks agree with the CPU."""
    offered, failures = probe.policy, []
    kernels = offered.attention
    # Kernels that rank above the one that was asked for will not run.
    first = kernels.index(asked) if (asked := settings.memory.attention) in kernels else 0
    fused = [kernel for kernel in kernels[first:] if kernel != "math"]
    dtypes = usable_dtypes(spec, settings.train.method == "full", settings.train.precision, offered)

    def works(policy: Policy) -> bool:
        kernel, dtype = policy.attention[0], policy.dtypes[0]
        name = f"{spec.title}'s blocks in {dtype}, with {' or '.join(policy.attention)} attention"
        if policy.cudnn != offered.cudnn:
            name += " and no cuDNN"
        timeout_s = COMPILE_TIMEOUT_S if kernel in KERNEL_PACKAGES else _REAL_WORK_TIMEOUT_S
        arguments = {"family": spec.full_name, "side": settings.data.resolution}
        result = probe.run(Check(name, f"{_REAL_WORK}:blocks", arguments, timeout_s), policy)
        if not result.passed:
            failures.append(f"{name} failed their test. {result.detail}")
        # Math attention is the last resort, so only a conclusive failure rules it out.
        return result.passed or (kernel == "math" and not result.is_conclusive)

    for index, dtype in enumerate(dtypes):
        for cudnn in dict.fromkeys((offered.cudnn, False)):
            plain = replace(offered, dtypes=(dtype,), cudnn=cudnn, attention=("math",))
            whole, *fewer = (replace(plain, attention=(*each, "math")) for each in _subsets(fused))
            if works(whole):
                found = whole
            elif fewer and works(plain):
                found = next(policy for policy in fewer if policy == plain or works(policy))
            else:
                continue
            if failures:
                taken = f"{dtype}, {found.attention[0]} attention"
                if cudnn != offered.cudnn:
                    taken += " and no cuDNN or MIOpen"
                probe.notices.append(f"The run uses {taken}, since {failures[0]}")
            return replace(found, dtypes=tuple(dtypes[index:]))
    raise ImpastoError(
        f"This card cannot be trusted with {spec.title}: {failures[-1]}",
        "Update the driver, and undo any overclocking.",
        OTHER_BACKEND,
        action("write a report for the bug tracker", "doctor", "--full"),
    )


def _subsets(kernels: Sequence[AttentionKernel]) -> Iterator[tuple[AttentionKernel, ...]]:
    """Yield subsets, largest first. The first kernel does most work, so it is dropped first."""
    for size in range(len(kernels), -1, -1):
        yield from reversed(list(itertools.combinations(kernels, size)))


def _fast_products(probe: Probe) -> Iterator[WeightType]:
    kinds: tuple[WeightType, ...] = "fp8", "int8"
    for kind in kinds:
        result = probe.run(Check(f"{kind} products", f"{_CHECKS}:check_products", {"kind": kind}))
        if result.passed:
            yield kind
        elif result.kind == "wrong numbers":
            # Report only wrong results: most GPUs just lack 8-bit matmuls, or gain nothing by them.
            probe.notices.append(f"Not using {kind} products. {result.detail}")


def _vae_route(probe: Probe, policy: Policy, model: ModelFolder, settings: Settings) -> VaeRoute:
    spec = model.spec
    if not (name := spec.components.autoencoder) or settings.memory.vae_on_cpu:
        return "usual"
    failure, found = None, _VAE_ROUTES[-1]
    for route in _VAE_ROUTES[:-1]:
        check = Check(
            f"{spec.title}'s VAE{_VAE_WORDS[route]}",
            f"{_REAL_WORK}:vae",
            {"route": route, "model": settings.model.model_dump(mode="json")},
            _REAL_WORK_TIMEOUT_S,
            key=(route, model.fingerprint((name,))),
        )
        result = probe.run(check, policy)
        # Latents are cached permanently, so an inconclusive check counts as a failure. But
        # damaged weights are not the GPU's fault, and the run will report them.
        if result.kind in ("passed", "bad input"):
            found = route
            break
        failure = failure or result
    if failure and failure.kind == "wrong numbers" and found == "fp32":
        # This need not be the GPU's fault: SDXL's own VAE fails from bf16 rounding alone.
        probe.notices.append(f"The VAE runs in fp32, since it is inexact in {policy.dtypes[0]}.")
    elif failure:
        probe.notices.append(
            f"The VAE runs{_VAE_WORDS[found]}. It failed its test on this card. {failure.detail}"
        )
    return found
