"""The environment variables that belong to a run, and follow it through the queue.

A sleeping run is woken by another run's engine, which may have been started with other ones.
"""

import re
from collections.abc import Mapping

from impasto_system.bundle import without_bundle

# What chooses a GPU, tunes its libraries, or says where programs and models are.
_OF_A_RUN = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|GLOO|HIP|ROCR|ROCM|ROCBLAS|HSA|MIOPEN|AMD|GPU|ZLUDA|ZE|ONEAPI"
    r"|HIPBLASLT|SYCL|PYTORCH|TORCH[A-Z]*|TRITON|DISABLE_ADDMM|OMP|MKL|HF|LD|DYLD)_\w+"
    r"|PATH|PYTHONPATH|CC|CXX"
)
# The queue is a plain file, so it gets no token and no address with a password.
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|KEY|CREDENTIALS?)$")
_WITH_PASSWORD = re.compile(r"://[^/\s]+@")


def of_a_run(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to store for a run that is started in this environment."""
    return {name: text for name, text in without_bundle(environ).items() if _is_own(name, text)}


def for_waking(stored: Mapping[str, str], wakers: Mapping[str, str]) -> dict[str, str]:
    """Return the waker's environment, with a run's own variables in place of the waker's."""
    shared = {name: text for name, text in wakers.items() if not _is_own(name, text)}
    return shared | {name: text for name, text in stored.items() if _is_own(name, text)}


def _is_own(name: str, text: str) -> bool:
    is_secret = _SECRET_NAME.search(name) or _WITH_PASSWORD.search(text)
    return bool(_OF_A_RUN.fullmatch(name)) and not is_secret and "\0" not in text
