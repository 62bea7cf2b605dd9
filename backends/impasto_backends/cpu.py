"""The CPU backend, which works everywhere, slowly."""

from impasto_backends.base import Backend, InstallPlan
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.policy import Policy


class CpuBackend(Backend):
    name = "cpu"
    title = "CPU"
    vendor = None
    torch_kind = "cpu"

    def detect(self, host: Host, gpu: Gpu) -> None:
        return None

    def install_plan(self, host: Host, gpu: Gpu | None) -> InstallPlan:
        return self.plan_for_wheel(host, "cpu")

    def policy(self, host: Host, gpu: Gpu | None) -> Policy:
        return Policy(device="cpu", dtypes=("fp32", "bf16", "fp16"), attention=("flash", "math"))
