"""Allocates pinned RAM, and returns freed RAM to the system."""

import contextlib
import ctypes
import mmap
import sys
import weakref

import torch

# The size of each pinned range, by its address.
_pinned: dict[int, int] = {}


class CannotPin(Exception):
    """The driver refused to pin more RAM. Windows, for one, pins only part of it."""

    def __init__(self) -> None:
        self.pinned_gib = pinned_gib()


def pinned_gib() -> float:
    return sum(_pinned.copy().values()) / 2**30


def pinned_if_possible(tensor: torch.Tensor) -> torch.Tensor:
    """Pin a small tensor, or leave it unpinned: torch would misreport the refusal as OOM."""
    try:
        return tensor.pin_memory()
    except RuntimeError:
        return tensor


def host_memory(size: int, pinned: bool) -> torch.Tensor:
    if not pinned:
        return torch.empty(size, dtype=torch.uint8)
    # torch's own pinned memory is rounded up to a power of two, which can waste half the RAM.
    pages = mmap.mmap(-1, size)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    runtime, address = torch.cuda.cudart(), memory.data_ptr()
    if int(runtime.cudaHostRegister(address, size, 0)):
        # CUDA reports the error again at the next launch, so absorb it here.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        raise CannotPin

    def unpin(_keeps_the_pages_mapped: mmap.mmap) -> None:
        del _pinned[address]
        runtime.cudaHostUnregister(address)

    _pinned[address] = size
    weakref.finalize(memory, unpin, pages).atexit = False
    return memory


def return_freed_memory() -> None:
    """Make glibc release the heap gaps that loading leaves, up to twice the weights' size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
