"""Tells running out of memory, which a run can get over, from every other failure."""

import contextlib
from collections.abc import Iterator

import torch

from impasto_backends.diagnosis import OutOfMemory, diagnose


def is_shortage(error: BaseException) -> bool:
    """Only torch's own allocator has an error class for it. Libraries and drivers have words."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and isinstance(diagnose(str(error)), OutOfMemory)


@contextlib.contextmanager
def surviving_shortage() -> Iterator[None]:
    """What follows the block runs once the error is gone, and with it the tensors that it held."""
    try:
        yield
    except RuntimeError as error:
        if not is_shortage(error):
            raise
