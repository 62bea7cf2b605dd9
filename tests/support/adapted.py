"""A few frozen layers with an adapter on them, and no model around them."""

import torch
from torch import nn

from impasto.engine.adapters.adapter import Adapter
from impasto.settings.resolved import ResolvedAdapter


def disturbed(adapter):
    """A new adapter is zero, which would hide most mistakes."""
    noise = torch.randn(len(adapter.master), generator=torch.Generator().manual_seed(1))
    adapter.master.add_(0.05 * noise)
    adapter.sync_working_copy()
    return adapter


def adapted(layers, method="lora", others=None, **settings):
    """Return the layers in a module, and their adapter: of rank 4 and alpha 3, unless set."""
    module = nn.Sequential(*layers).requires_grad_(False)
    names, chosen = list(map(str, range(len(module)))), {"rank": 4, "alpha": 3} | settings
    adapter = Adapter(module, names, ResolvedAdapter(**chosen), method, 0, others or {})
    return module, disturbed(adapter)


def gradient_of(adapter, output):
    adapter.gradient.zero_()
    adapter.add_gradient_of(output.float().square().mean())
    return adapter.gradient.clone()
