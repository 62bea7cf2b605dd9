"""Keeps frozen blocks in RAM, and brings each to the card just before it runs.

The streamed blocks take turns in two slots, and their layers point at their slot for good. So
addresses never change, which lets a graph capture the copies too. Nothing is ever copied back.
"""

import contextlib
import mmap
import weakref
from collections.abc import Sequence

import torch

_ALIGNMENT = 256


class CannotPin(Exception):
    """Windows, for one, pins only part of the RAM."""


def bytes_for(sizes: Sequence[int]) -> int:
    return sum(map(_aligned, sizes))


class Streamer:
    """With `overlap`, the next block is copied on a second stream while this one runs."""

    def __init__(self, device: torch.device, slot_bytes: int, overlap: bool) -> None:
        self._slots = [torch.empty(slot_bytes, dtype=torch.uint8, device=device) for _ in range(2)]
        self._held: list[int | None] = [None, None]
        self._stored: list[torch.Tensor] = []
        self._copies = torch.cuda.Stream(device) if overlap and device.type == "cuda" else None

    def add(self, tensors: Sequence[torch.Tensor]) -> int:
        """Take over these tensors of the next block in running order, and return its number."""
        size = bytes_for([tensor.nbytes for tensor in tensors])
        stored = _host_memory(size, pinned=self._copies is not None)
        slot, start = self._slots[len(self._stored) % 2], 0
        for tensor in tensors:
            span = slice(start, start + tensor.nbytes)
            stored[span].copy_(tensor.detach().flatten().view(torch.uint8))
            # Through `data`, so that autograd does not take the copies for changes to its inputs.
            tensor.data = slot[span].view(tensor.dtype).view(tensor.shape)
            start += _aligned(tensor.nbytes)
        self._stored.append(stored)
        return len(self._stored) - 1

    def begin_pass(self) -> None:
        """A graph is replayed after any other, so it can rely on nothing that the slots hold."""
        self._held = [None, None]
        self._fetch(0)

    def enter(self, block: int, backward: bool) -> None:
        self._fetch(block)
        if self._copies is not None:
            torch.cuda.current_stream().wait_stream(self._copies)
            following = block - 1 if backward else block + 1
            if 0 <= following < len(self._stored):
                self._fetch(following)

    def _fetch(self, block: int) -> None:
        if self._held[block % 2] == block:
            return
        stored = self._stored[block]
        if self._copies is not None:
            # The slot's last tenant must have finished.
            self._copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copies):
            self._slots[block % 2][: len(stored)].copy_(stored, self._copies is not None)
        self._held[block % 2] = block


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _host_memory(size: int, pinned: bool) -> torch.Tensor:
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
