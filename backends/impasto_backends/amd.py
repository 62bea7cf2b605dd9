"""What ROCm and ZLUDA both need to know about an AMD architecture."""

from impasto_backends.gpu import Gpu
from impasto_backends.policy import Dtype


def arch_name(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def arch_numbers(arch: str) -> tuple[int, int, int]:
    digits = arch.removeprefix("gfx")
    return int(digits[:-2]), int(digits[-2], 16), int(digits[-1], 16)


def has_matrix_cores(gpu: Gpu | None) -> bool:
    """Return whether a GPU has fast bf16: RDNA 3 or later, or Instinct MI200 or later."""
    if gpu is None or gpu.arch is None:
        return False
    major, minor, _ = arch_numbers(gpu.arch)
    return major >= 11 or gpu.arch == "gfx90a" or (major == 9 and minor >= 4)


def dtypes_for(gpu: Gpu | None) -> tuple[Dtype, ...]:
    # torch.cuda.is_bf16_supported() says yes on every AMD card, however slow it is.
    return ("bf16", "fp16", "fp32") if has_matrix_cores(gpu) else ("fp16", "fp32")
