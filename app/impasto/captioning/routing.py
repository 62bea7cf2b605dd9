"""Chooses between the GPU and the CPU, before onnxruntime is loaded."""

from dataclasses import dataclass

from impasto_backends.policy import Policy
from impasto_backends.registry import get_backend

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
# Takes the place of a provider's name for a model that transformers runs.
TORCH_GPU = "PyTorch on the GPU"


@dataclass(frozen=True)
class Route:
    provider: str
    # Completes the words "Running on the CPU, because ...".
    reason: str

    @property
    def line(self) -> str:
        device = "CPU" if self.provider == CPU else "GPU"
        return f"Running on the {device} ({self.provider}), because {self.reason}."


def choose_route(policy: Policy) -> Route:
    if policy.device == "cpu":
        return Route(CPU, "no graphics card is set up")
    backend = get_backend(policy.backend).title if policy.backend else "this backend"
    provider = policy.onnx_providers[0]
    if provider == CPU:
        return Route(CPU, f"onnxruntime cannot use the card under {backend}")
    if not policy.cudnn:
        return Route(CPU, f"cuDNN does not work under {backend}")
    return Route(provider, f"cuDNN works under {backend}")
