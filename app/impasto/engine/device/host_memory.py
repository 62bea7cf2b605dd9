"""Allocates RAM that the GPU can copy to and from while it computes, and hands RAM back."""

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
    """Pin a small tensor. torch reports a refusal as OOM, which it is not."""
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
        # The runtime reports the error once more, to whatever is launched next.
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
    """Make glibc free the gaps that copies leave between weights: up to twice their size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
