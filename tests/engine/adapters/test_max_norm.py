"""The max-norm limit, against the norm of each layer's whole change."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from impasto.adapters.merge import weight_change
from impasto.adapters.shapes import by_layer
from impasto.engine.optimizers.max_norm import MaxNorm
from impasto.engine.optimizers.optimizer import Optimizer
from impasto.settings.schema import TrainSettings
from tests.support.adapted import adapted
from tests.support.rig import assert_same

pytestmark = pytest.mark.parametrize("method", ["lora", "dora", "loha", "lokr"])


def uneven(method):
    """At rank 2, LoKr factors some of these layers and has others whole."""
    layers = [nn.Conv2d(36, 16, 3), nn.Linear(4, 4), *(nn.Linear(100, 64) for _ in range(4))]
    _, adapter = adapted(layers, method, rank=2)
    for name, view in adapter.split(adapter.master).items():
        view.mul_(1 + int(name[0]) % 3)
    return adapter


def norms(adapter):
    layers = by_layer(adapter.weights()).items()
    return {name: 3 / 2 * np.linalg.norm(weight_change(factors)) for name, factors in layers}


def test_layers_over_the_limit_come_down_to_it_by_all_their_factors_alike(method):
    adapter = uneven(method)
    before, sizes = by_layer(adapter.weights()), norms(adapter)
    limit = float(np.median(list(sizes.values())))
    MaxNorm(adapter, limit).apply(torch.tensor(False))
    assert norms(adapter) == pytest.approx({n: min(s, limit) for n, s in sizes.items()}, rel=1e-4)
    for layer, factors in by_layer(adapter.weights()).items():
        share = min(1, limit / sizes[layer]) ** (1 / len(factors.keys() - {"magnitude"}))
        for kind, value in factors.items():
            wanted = before[layer][kind] * (1 if kind == "magnitude" else share)
            np.testing.assert_allclose(value, wanted, rtol=0 if share == 1 else 1e-4)


def test_an_update_limits_the_layers_and_their_average_unless_it_is_skipped(method):
    adapter, rate = uneven(method), torch.tensor(1e-3)
    limit, start = min(norms(adapter).values()) / 2, adapter.master.clone()
    optimizer = Optimizer(adapter, TrainSettings(ema=0.9), False, MaxNorm(adapter, limit))
    optimizer.update(rate, torch.tensor(torch.nan))
    assert_same(adapter.master, start)
    optimizer.update(rate, torch.zeros(()))
    with optimizer.eval_weights():
        assert list(norms(adapter).values()) == pytest.approx([limit] * 6, rel=1e-4)


def test_it_reads_no_value_on_the_host(method):
    limit = MaxNorm(uneven(method), 1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        limit.apply(torch.ones(()).isnan())
