"""RAM that the card can copy to and from while it computes."""

import contextlib
import mmap
import weakref

import torch


class CannotPin(Exception):
    """Windows, for one, pins only part of the RAM."""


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
        runtime.cudaHostUnregister(address)

    weakref.finalize(memory, unpin, pages).atexit = False
    return memory
