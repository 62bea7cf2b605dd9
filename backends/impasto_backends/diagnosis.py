"""Turns what drivers and libraries say when they fail into a cause and a remedy."""

import contextlib
import re
from dataclasses import dataclass

from impasto_backends import workarounds
from impasto_backends.host import Host
from impasto_backends.prerequisites import INSTALL_RUNTIME, TURN_OFF_APP_CONTROL, WindowsProblem
from impasto_system.errors import ImpastoError


class OutOfMemory(ImpastoError):
    """The GPU's memory or the computer's ran out. The same work may succeed later."""


@dataclass(frozen=True)
class _Symptom:
    # Every one of these must be found in the text.
    patterns: tuple[str, ...]
    cause: str
    remedy: str
    error: type[ImpastoError] = ImpastoError
    workaround: workarounds.Workaround | None = None

    def is_in(self, text: str) -> bool:
        return all(re.search(pattern, text, re.IGNORECASE) for pattern in self.patterns)

    def explain(self) -> ImpastoError:
        return self.error(self.cause, self.remedy)


_REPAIR = "Run `impasto setup` to install the right build."
_REPAIR_ZLUDA = "Run `impasto setup --backend zluda`."
_USE_LESS = "Close other programs, or lower train.batch_size or data.resolution."
_MORE_RAM = f"{_USE_LESS} A larger swap or page file also helps."
_PLAIN_STEPS = "add `--set memory.graph=false` and add `--set memory.overlap=false`"
# Windows words an error in the user's language, so only its number is sure.
_WINDOWS_ERROR = r"(WinError|os error|error code:?) <?({})\b"
_GPU_MEMORY = (
    r"(CUDA|HIP|XPU|MPS backend|CUDA error:|HIP error:) out of memory"
    r"|(CU|HIP|ROC)(BLAS|DNN)_STATUS_ALLOC_FAILED|OUT_OF_DEVICE_MEMORY"
)
_HIPBLASLT = _Symptom(
    (r"HIPBLAS_STATUS_(INTERNAL_ERROR|NOT_SUPPORTED)",),
    "AMD's hipBLASLt library failed on this card.",
    "Start again: Impasto now leaves hipBLASLt off. Do not use 8-bit matrix products on this card.",
    workaround="no-hipblaslt",
)

# The more telling come first, since one failure often prints several of these.
_FAILURES = (
    _Symptom(
        (_WINDOWS_ERROR.format(1455) + r"|0x800705AF|paging file is too small",),
        "The computer ran out of memory: RAM and the page file are both used up.",
        _MORE_RAM,
        OutOfMemory,
    ),
    _Symptom(
        (_WINDOWS_ERROR.format(4551) + r"|0x800711C7|Application Control policy has blocked",),
        "Windows blocked a library: Smart App Control, or an administrator's policy, is on.",
        f"Ask the administrator if there is one, or else {TURN_OFF_APP_CONTROL}",
        WindowsProblem,
    ),
    _Symptom(
        (r"Visual C\+\+ Redistributable is not installed", _WINDOWS_ERROR.format("126|1114")),
        "Microsoft's Visual C++ runtime, which PyTorch needs, is not installed.",
        INSTALL_RUNTIME,
        WindowsProblem,
    ),
    _Symptom(
        (_WINDOWS_ERROR.format(1114),),
        "A library failed as it loaded, most often because the Visual C++ runtime is too old.",
        f"{INSTALL_RUNTIME} If it still fails, update the GPU's driver.",
    ),
    _Symptom(
        (r"driver/library version mismatch",),
        "NVIDIA's driver was updated, and the old one is still running.",
        "Restart the computer.",
    ),
    _Symptom(
        (r"NVIDIA driver on your system is too old|driver version is insufficient",),
        "NVIDIA's driver is too old for this build of PyTorch.",
        "Update the driver, or run `impasto setup` for a build that suits it.",
    ),
    _Symptom(
        (r"Torch not compiled with (CUDA|XPU) enabled",),
        "The installed PyTorch was built without support for this GPU.",
        _REPAIR,
    ),
    _Symptom(
        (r"Found no NVIDIA driver",),
        "This PyTorch is built for NVIDIA cards, and there is no NVIDIA driver.",
        "With an AMD card, run `impasto setup`. With an NVIDIA card, install its driver.",
    ),
    _Symptom(
        (r"Unable to open /dev/kfd.*Permission denied",),
        "Your account is not allowed to use the AMD card.",
        "Run `sudo usermod -a -G render,video $LOGNAME`, then log out and in again.",
    ),
    _Symptom(
        (r"Unable to open /dev/kfd|No HIP GPUs are available|no ROCm-capable device is detected",),
        "ROCm sees no AMD card: the driver is missing or too old, or the card is hidden.",
        "Run `impasto doctor`. Update the driver, and remove any *_VISIBLE_DEVICES variable. "
        "A container needs `--device /dev/kfd --device /dev/dri`.",
    ),
    _Symptom(
        (r"No CUDA GPUs are available|no CUDA-capable device is detected",),
        "CUDA sees no card.",
        "Run `impasto doctor`, and check CUDA_VISIBLE_DEVICES. A container needs `--gpus all`.",
    ),
    _Symptom(
        (r"Cannot read.*TensileLibrary",),
        "rocBLAS has no kernels for this card, or the integrated graphics were picked.",
        "Choose the card with device.gpu, or run `impasto setup`. Under ZLUDA, this card needs "
        r"kernels built by the community in the HIP SDK's bin\rocblas\library.",
    ),
    _Symptom(
        (
            r"invalid device function|no kernel image is available|hipErrorNoBinaryForGpu"
            r"|device kernel image is invalid|hipErrorInvalidImage",
        ),
        "This build of PyTorch has no code for the GPU, or the integrated graphics were picked.",
        "Choose the card with device.gpu, remove any HSA_OVERRIDE_GFX_VERSION, and update the "
        f"driver. {_REPAIR}",
    ),
    _Symptom(
        (r"(Could not find module|Error loading).*(hiprtc|rocblas|rocsolver|rocsparse|hipfft)",),
        "A library of the HIP SDK is missing: the SDK was removed, or replaced by another version.",
        f"Install HIP SDK 6.4 if there is none. {_REPAIR_ZLUDA}",
    ),
    _Symptom(
        (r"caffe2_nvrtc\.dll",),
        "PyTorch could not load its GPU libraries: the HIP SDK was not found, or this Python is "
        "from the Microsoft Store.",
        f"{_REPAIR_ZLUDA} That finds the SDK and brings a Python of its own.",
    ),
    _Symptom(
        (r"CUBLAS_STATUS_NOT_SUPPORTED.*cublasLt",),
        "cuBLASLt refused a matrix product. ZLUDA does not have it at all.",
        "Under ZLUDA, remove your own DISABLE_ADDMM_CUDA_LT variable so that Impasto can set it.",
    ),
    _Symptom(
        (r"CUBLAS_STATUS_NOT_SUPPORTED",),
        "cuBLAS refused a matrix product. Under ZLUDA this means that NVIDIA's library was loaded "
        "in place of ZLUDA's.",
        "Run `impasto setup` to repair the backend.",
    ),
    _Symptom(
        (r"CUDNN_STATUS_INTERNAL_ERROR", r"cudnnSetStream"),
        "onnxruntime tried to use cuDNN, which ZLUDA does not have.",
        "Caption on the CPU.",
    ),
    _Symptom(
        (r"Memory access fault by GPU node",),
        "The AMD driver stopped a kernel that read the wrong memory.",
        "Remove any HSA_OVERRIDE_GFX_VERSION, add `--set memory.overlap=false`, and resume. If it "
        "happens again, add `--set memory.graph=false`, and update the system and its driver.",
    ),
    _Symptom(
        (r"illegal memory access|misaligned address|illegal instruction was encountered",),
        "A GPU kernel read the wrong memory.",
        "Resume with `--set memory.attention=efficient`, or `=math`. If it happens again, update "
        f"the driver, {_PLAIN_STEPS}.",
    ),
    _Symptom(
        (
            r"fallen off the bus|GPU is lost|DEVICE_(LOST|REMOVED|HUNG)|GPU Hang|GPU reset"
            r"|unspecified launch failure|launch timed out|uncorrectable ECC"
            r"|(CUDA|HIP) error: unknown error",
        ),
        "The GPU stopped answering, as after sleep, a driver reset, overheating or a power dip.",
        "Restart the computer, undo any overclocking, and resume the run.",
    ),
    _HIPBLASLT,
    _Symptom(
        (r"MIOpen.*Cannot open database file",),
        "AMD's MIOpen library cannot open its cache: the folder is not writable, or on Windows "
        "its path has letters outside ASCII.",
        "Set MIOPEN_CUSTOM_CACHE_DIR and MIOPEN_USER_DB_PATH to a plain folder of your own.",
    ),
    _Symptom(
        (r"miopenStatus(Internal|Unknown)Error",),
        "AMD's MIOpen library failed on a convolution.",
        "Start again: Impasto now leaves MIOpen off.",
        workaround="no-miopen",
    ),
    _Symptom(
        (r"unable to find an engine to execute",),
        "cuDNN or MIOpen has no kernel for a convolution. ZLUDA has no cuDNN at all.",
        "Run `impasto setup`, whose test turns off what does not work. It can also mean that the "
        "GPU's memory is nearly full.",
    ),
    _Symptom(
        (r"No module named 'torch\._C\._distributed_c10d'",),
        "This is an early Windows build of PyTorch for AMD, with parts missing.",
        "Run `impasto setup --backend rocm` for a current one.",
    ),
    _Symptom(
        (r"too old to be supported by the triton GPU compiler",),
        "This card is too old for torch.compile.",
        "Turn compiling off.",
    ),
    _Symptom(
        (r"std::bad_alloc", r"torchaudio"),
        "torchaudio crashes on loading with this build of PyTorch.",
        "Uninstall torchaudio, which Impasto does not need.",
    ),
    _Symptom(
        (_GPU_MEMORY, r"scaled_dot_product_attention"),
        "The GPU ran out of memory in attention, whose needs grow fast with the picture's size.",
        "Lower data.resolution, or else train.batch_size.",
        OutOfMemory,
    ),
    _Symptom((_GPU_MEMORY,), "The GPU ran out of memory.", _USE_LESS, OutOfMemory),
    _Symptom(
        (r"DefaultCPUAllocator|\bMemoryError|std::bad_alloc",),
        "The computer ran out of memory (RAM).",
        _MORE_RAM,
        OutOfMemory,
    ),
    _Symptom(
        (_WINDOWS_ERROR.format(126) + r"|DLL load failed while importing",),
        "Windows could not load a library, most often for lack of the Visual C++ runtime.",
        f"{INSTALL_RUNTIME} If it still fails, see whether Smart App Control or an antivirus "
        "program has blocked a file, and run `impasto setup --repair`.",
    ),
)

# These explain a line in a log, and never why a process died.
_WARNINGS = (
    _Symptom(
        (r"hipBLASLt on an unsupported architecture",),
        "This card has no hipBLASLt, so PyTorch uses hipBLAS.",
        "Nothing needs doing.",
    ),
    _Symptom(
        (r"Current AMD GPU is still experimental",),
        "PyTorch is skipping fused attention on this card, which costs speed and memory.",
        "Remove your own TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL variable, or set it to 1.",
    ),
)

# A signal is negative from Python, and 128 more than its number from a shell.
_KILLED = (-9, 137)
_WINDOWS_NO_MEMORY = (0xC0000017, 0xC000012D)
_ACCESS_VIOLATION = 0xC0000005
_STACK_OVERFLOW = 0xC00000FD
_CRASHED = (-11, 139, -6, 134, -7, 135, _STACK_OVERFLOW, 0xC0000409)
_AFTER_A_CRASH = (
    f"If a run was training, {_PLAIN_STEPS}, then resume it. Otherwise, or if it happens "
    "again, update the GPU's driver, and run `impasto setup` to test the backend."
)


def diagnose(text: str, exit_code: int | None = None) -> ImpastoError | None:
    """Explain an error's text, or the last output and exit code of a process that died."""
    code = _unsigned(exit_code)
    if code in _KILLED or code in _WINDOWS_NO_MEMORY:
        return OutOfMemory(
            "The system ended the process, most likely because memory (RAM) ran out.",
            "Close other programs, or enlarge the swap or page file. In a container, raise its "
            "memory limit.",
        )
    if symptom := _find(text, code):
        return symptom.explain()
    if code == _ACCESS_VIOLATION:
        return ImpastoError(
            "A driver or native library crashed. On Windows, running out of RAM and page file "
            "can end in the same way.",
            "If memory was nearly full, close other programs or enlarge the page file. "
            + _AFTER_A_CRASH,
        )
    if code in _CRASHED:
        return ImpastoError("A driver or native library crashed.", _AFTER_A_CRASH)
    warnings = _WARNINGS if code is None and "Traceback" not in text else ()
    return next((warning.explain() for warning in warnings if warning.is_in(text)), None)


def learn_from_failure(text: str, exit_code: int | None = None) -> bool:
    """Keep what failed off from the next activation on. True if that makes a retry worthwhile."""
    symptom = _find(text, _unsigned(exit_code))
    if symptom is not None and symptom.workaround is not None:
        # A full disk must not hide the failure that is being reported.
        with contextlib.suppress(ImpastoError):
            return workarounds.remember(Host(), symptom.workaround)
    return False


def _find(text: str, exit_code: int | None) -> _Symptom | None:
    if "_int_mm" in text and (exit_code == _ACCESS_VIOLATION or "0xc0000005" in text.lower()):
        return _HIPBLASLT
    return next((symptom for symptom in _FAILURES if symptom.is_in(text)), None)


def _unsigned(exit_code: int | None) -> int | None:
    """Windows' status codes are also met as large negative numbers."""
    return exit_code % 2**32 if exit_code is not None and exit_code < -255 else exit_code
