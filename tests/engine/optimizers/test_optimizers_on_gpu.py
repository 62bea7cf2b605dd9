"""Every optimizer in a graph, against the same optimizer called plainly."""

import math
from typing import get_args

import pytest
import torch

from impasto.engine.device.graphs import GraphRunner
from impasto.settings.schema import OptimizerName
from impasto_system.progress import SILENT
from tests.support.optimizer_rig import Descent
from tests.support.rig import assert_near, assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def walked(name, device, graphs):
    walk = Descent(name, device, {"kernel": 0.5}, ema=0.9, clip_norm=1)
    runner = GraphRunner(torch.device(device), graphs, SILENT)
    walk.walk(range(1, 10), runner).walk([10], runner, poison=math.nan).result()
    walk.walk(range(10, 30), runner)
    assert runner.use_graphs == graphs, "the capture failed"
    return walk


@pytest.mark.parametrize("name", get_args(OptimizerName))
def test_a_captured_optimizer_equals_the_plain_one(name):
    captured, plain = walked(name, "cuda", True), walked(name, "cuda", False)
    assert_same(captured.optimizer.state(), plain.optimizer.state())
    on_cpu = walked(name, "cpu", False)
    assert_near(captured.result().cpu() - on_cpu.start, on_cpu.result() - on_cpu.start, 0.02)
