"""What the engine may do on a device. It asks this, and never for a vendor's name."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["bf16", "fp16", "fp32"]
AttentionKernel = Literal["cudnn", "flash", "flash_attn", "aiter", "efficient", "math"]
# The kernels that are not torch's, and the distributions that bring them. Users install these.
KERNEL_PACKAGES = {"flash_attn": "flash-attn", "aiter": "amd-aiter"}


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A backend says what is worth trying; the probe narrows that to what works."""

    device: Literal["cuda", "mps", "xpu", "cpu"]
    # Both best first. The probe orders the kernels by their measured speed.
    dtypes: tuple[Dtype, ...]
    attention: tuple[AttentionKernel, ...]
    cudnn: bool
    graphs: bool
    compile: bool
    onnx_providers: tuple[str, ...] = ("CPUExecutionProvider",)
    # Kernels are translated on first use, which can take many silent minutes.
    compiles_on_first_use: bool = False
    # Only for naming the command that repairs it.
    backend: str | None = None
