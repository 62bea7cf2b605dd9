"""What the engine may do on a device. The engine asks this, and never for a vendor's name."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["bf16", "fp16", "fp32"]
AttentionKernel = Literal["cudnn", "flash", "flash_attn", "aiter", "efficient", "math"]
# The kernels that are not torch's, and the distributions that bring them. Users install these.
KERNEL_PACKAGES = {"flash_attn": "flash-attn", "aiter": "amd-aiter"}


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The paths that a backend thinks worth trying. The probe narrows them to those that work."""

    device: Literal["cuda", "mps", "xpu", "cpu"]
    # Both best first. The probe orders the kernels by their measured speed.
    dtypes: tuple[Dtype, ...]
    attention: tuple[AttentionKernel, ...]
    cudnn: bool = False
    graphs: bool = False
    compile: bool = False
    onnx_providers: tuple[str, ...] = ("CPUExecutionProvider",)
    # Kernels are translated on first use, which can take many silent minutes.
    compiles_on_first_use: bool = False
    # Only for naming the command that repairs it.
    backend: str | None = None
