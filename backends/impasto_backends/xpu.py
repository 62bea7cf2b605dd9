"""The XPU backend, for Intel's Arc graphics."""

import re
from dataclasses import replace

from impasto_backends.base import Backend, Fit, InstallPlan, Offer, no_gpu_problem
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.policy import Policy

# The high bytes of the PCI ids of Arc A and B, then of Meteor, Lunar and Panther Lake's graphics.
_ARC_ID_FAMILIES = (0x56, 0xE2, 0x7D, 0x64, 0xB0)


def _is_arc(gpu: Gpu) -> bool:
    if gpu.name is not None:
        return re.search(r"\bArc\b", gpu.name) is not None
    return (gpu.device_id or 0) >> 8 in _ARC_ID_FAMILIES


class XpuBackend(Backend):
    name = "xpu"
    title = "Intel XPU"
    vendor = "intel"
    torch_kind = "xpu"

    def detect(self, host: Host, gpu: Gpu) -> Offer | None:
        if not _is_arc(gpu) or host.system == "macos":
            return None
        return Offer(Fit.NATIVE, f"The {gpu.label} runs on XPU, Intel's own way to compute.")

    def install_plan(self, host: Host, gpu: Gpu | None) -> InstallPlan:
        problems = () if gpu and self.detect(host, gpu) else (no_gpu_problem("Intel Arc GPU"),)
        return replace(self.plan_for_wheel(host, "xpu"), problems=problems)

    def visibility_variables(self, host: Host) -> tuple[str, ...]:
        return ("ZE_AFFINITY_MASK",)

    def environment(self, host: Host, gpu: Gpu | None) -> dict[str, str]:
        return {"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}

    def policy(self, host: Host, gpu: Gpu | None) -> Policy:
        return Policy(
            device="xpu", dtypes=("bf16", "fp16", "fp32"), attention=("flash", "efficient", "math")
        )
