"""An encoder's device, dtype and kernels. A VAE has safer routes, for GPUs that get it wrong."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from impasto.engine.device.policy import DTYPES
from impasto.planning.plan import Plan


@dataclass(frozen=True)
class Route:
    device: torch.device
    dtype: torch.dtype
    # Without fused attention, and without cuDNN or MIOpen.
    is_plain: bool = False

    @classmethod
    def of_vae(cls, plan: Plan, device: torch.device) -> Self:
        return cls(
            torch.device("cpu") if plan.vae == "cpu" else device,
            DTYPES[plan.precision] if plan.vae == "usual" else torch.float32,
            is_plain=plan.vae == "plain",
        )

    @property
    def key(self) -> tuple[object, ...]:
        """The route's part of a cache key, so that no other route reuses its faulty results."""
        name_of = getattr(torch.get_device_module(self.device), "get_device_name", str)
        return name_of(self.device), str(self.dtype), self.is_plain, torch.__version__

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        if not self.is_plain:
            yield
            return
        uses_cudnn, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            with sdpa_kernel(SDPBackend.MATH):
                yield
        finally:
            torch.backends.cudnn.enabled = uses_cudnn
