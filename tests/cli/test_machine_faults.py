"""What the machine does to a real engine: it wants to sleep, loses its card, or lacks a kernel."""

import json

import pytest

from tests.support.faults import with_fault
from tests.support.waiting import state_of

pytestmark = pytest.mark.slow
LOSES_ITS_CARD = """
import sys
if "impasto.engine" in sys.orig_argv:
    import itertools, torch, wakepy
    grad, calls = torch.autograd.grad, itertools.count(1)

    def fourth_fails(*arguments, **options):
        mode = wakepy.current_mode()
        print("Sleep is held off by", mode.name if mode and mode.active else None)
        if next(calls) == 4:
            raise RuntimeError("CUDA error: unspecified launch failure")
        return grad(*arguments, **options)

    torch.autograd.grad = fourth_fails
"""


def test_sleep_is_held_off_and_a_lost_card_names_the_checkpoint(impasto, job, tmp_path):
    faulty = with_fault(tmp_path, LOSES_ITS_CARD) | {"WAKEPY_FAKE_SUCCESS": "1"}
    arguments = job("run", "train.steps=9", "save.every=2", "memory.attention=cudnn")
    said = impasto("train", *arguments, "--json", status=1, env=faulty)
    error, run = json.loads(said.stdout)["error"], tmp_path / "run"
    assert "stopped answering" in error["cause"]
    assert f"go on from step {state_of(run).saved_step}," in error["remedy"]
    assert not (run / "run.safetensors").exists()
    log = (run / "engine.log").read_text()
    assert log.count("Sleep is held off by keep.running") == log.count("Sleep is held") == 4
    # The processor has no cuDNN, as ROCm and ZLUDA have none.
    assert 0 < said.stderr.index("cudnn") < said.stderr.index("Encoding pictures")
