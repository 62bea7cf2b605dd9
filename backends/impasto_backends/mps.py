"""The Metal backend, for Apple silicon."""

from dataclasses import replace

from impasto_backends.base import Backend, Fit, InstallPlan, Offer, no_gpu_problem
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.policy import Policy


class MpsBackend(Backend):
    name = "mps"
    title = "Apple Metal"
    vendor = "apple"
    torch_kind = "cpu"

    def detect(self, host: Host, gpu: Gpu) -> Offer | None:
        return Offer(Fit.NATIVE, f"The {gpu.label} runs on Metal, Apple's own way to compute.")

    def install_plan(self, host: Host, gpu: Gpu | None) -> InstallPlan:
        problems = () if gpu else (no_gpu_problem("Apple silicon GPU"),)
        return replace(self.plan_for_wheel(host, "mps"), problems=problems)

    def environment(self, host: Host, gpu: Gpu | None) -> dict[str, str]:
        return {"PYTORCH_ENABLE_MPS_FALLBACK": "1"}

    def policy(self, host: Host, gpu: Gpu | None) -> Policy:
        # bf16 needs macOS 14; on older versions the probe drops it.
        return Policy(device="mps", dtypes=("bf16", "fp16", "fp32"), attention=("math",))
