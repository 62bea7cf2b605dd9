"""What ROCm and ZLUDA both need to know about an AMD architecture."""

from impasto_backends.gpu import Gpu
from impasto_backends.policy import Dtype
from impasto_system.errors import ImpastoError


def arch_name(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def arch_numbers(arch: str) -> tuple[int, int, int]:
    digits = arch.removeprefix("gfx")
    return int(digits[:-2]), int(digits[-2], 16), int(digits[-1], 16)


def has_matrix_cores(gpu: Gpu | None) -> bool:
    """RDNA 3 and later, and Instinct from the MI200 on. They alone have fast bf16."""
    if gpu is None or gpu.arch is None:
        return False
    major, minor, _ = arch_numbers(gpu.arch)
    return major >= 11 or gpu.arch == "gfx90a" or (major == 9 and minor >= 4)


def dtypes_for(gpu: Gpu | None) -> tuple[Dtype, ...]:
    # torch.cuda.is_bf16_supported() says yes on every AMD card, however slow it is.
    return ("bf16", "fp16", "fp32") if has_matrix_cores(gpu) else ("fp16", "fp32")


def no_route_problem(gpu: Gpu, may_try_zluda: bool) -> ImpastoError:
    remedy = "That takes an RX 5000 or later."
    if may_try_zluda:
        remedy += (
            " Others run such cards through ZLUDA, but with an older PyTorch than Impasto needs; "
            "`impasto setup --backend zluda` tries all the same."
        )
    cause = f"The {gpu.label} cannot train on this system: no current PyTorch has code for it."
    return ImpastoError(cause, remedy)


def unknown_arch_problem(gpu: Gpu) -> ImpastoError:
    return ImpastoError(
        f"The architecture of the {gpu.label} could not be told.",
        "Name it, as in `impasto setup --arch gfx1100`. AMD lists it as the card's LLVM target.",
    )
