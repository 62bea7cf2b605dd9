"""The real commands with two ranks on the processor."""

import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.processes.launch import is_running
from tests.support.faults import with_fault
from tests.support.waiting import state_of, wait_for, wait_for_step

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="one GPU only")]
TWO = ["device.gpus=0,1", "train.batch_size=1"]
SHORT_OF_MEMORY_ONCE = """
import json, sys
if "impasto.engine.distributed" in sys.orig_argv:
    attempt = json.loads(sys.orig_argv[-1])
    if attempt["rank"]["number"] == 1 and attempt["number"] == 0:
        import itertools, torch
        grad, calls = torch.autograd.grad, itertools.count(1)

        def third_fails(*arguments, **options):
            if next(calls) == 3:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return grad(*arguments, **options)

        torch.autograd.grad = third_fails
        from impasto.planning import footprint
        footprint.vram_gib = lambda *_: 100.0
"""
NO_DISTRIBUTED = """
import sys
if "impasto.engine.distributed" in sys.orig_argv:
    import torch.distributed
    torch.distributed.is_available = lambda: False
"""


def ranks_of(folder):
    return sorted(psutil.Process(state_of(folder).started.pid).children(), key=lambda p: p.pid)


def assert_same_weights(folder, reference):
    """Taken together: where a gradient is truly zero, Adam makes steps of its rounding errors."""

    def learned(run):
        weights = find_checkpoint(RunFolder(run)).weights()
        return np.concatenate([weights[n].ravel() for n in sorted(weights) if n.endswith(".up")])

    ours, theirs = learned(folder), learned(reference)
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)


def test_a_dead_rank_ends_the_run_which_then_resumes_on_one_gpu(impasto, job, start, tmp_path):
    folder, long = tmp_path / "two", ["train.steps=5000", "save.every=0", "train.warmup_steps=0"]
    process = start("train", *job("two", *long, "train.batch_size=1"), "--gpus", "0,1")
    wait_for_step(folder, 3)
    ranks = ranks_of(folder)
    addresses = {link.laddr.ip for rank in ranks for link in rank.net_connections()}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1"}
    ranks[1].kill()
    error = process.stderr.read()
    assert process.wait() == 1
    assert "Rank 1 (CPU) ended unexpectedly with exit code -9" in error
    assert not any(rank.is_running() for rank in ranks)
    step = find_checkpoint(RunFolder(folder)).step
    assert step == state_of(folder).step

    length = f"train.steps={step + 2}"
    resumed = impasto("resume", folder, "--gpus", "0", "--set", length)
    assert "The global batch stays at 2" in resumed.stderr
    impasto("train", *job("one", *long, length))
    assert_same_weights(folder, tmp_path / "one")


def test_two_machines_step_down_together_and_need_no_shared_disk(impasto, job, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    variables = with_fault(tmp_path, SHORT_OF_MEMORY_ONCE) | loopback
    machines = [
        subprocess.Popen(
            [
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={n}"),
                *("--master-addr=127.0.0.1", f"--master-port={port}", "-m", "impasto", "train"),
                *job(f"machine-{n}", "train.steps=4", "save.every=0", "train.batch_size=1"),
            ],
            env=variables | {"IMPASTO_HOME": str(tmp_path / f"home-{n}")},
            stderr=subprocess.PIPE,
            text=True,
        )
        for n in range(2)
    ]
    try:
        output = [machine.communicate(timeout=600)[1] for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    assert [machine.returncode for machine in machines] == [0, 0], output
    assert "Rank 1 (CPU): The card ran out of memory" in output[0]
    assert "Training 4 steps, 2 of them done," in output[0]
    assert not (tmp_path / "machine-1").exists()
    impasto("train", *job("one", "train.steps=4", "save.every=0"))
    assert_same_weights(tmp_path / "machine-0", tmp_path / "one")


def test_a_sharded_run_stops_on_request_and_no_rank_outlives_its_engine(
    impasto, job, start, tmp_path
):
    folder = tmp_path / "run"
    process = start("train", *job("run", *TWO, "train.method=full", "train.steps=5000"))
    wait_for_step(folder, 2)
    impasto("stop", folder)
    assert process.wait() == 0
    assert find_checkpoint(RunFolder(folder)).step == state_of(folder).step
    assert RunFolder(folder).adapter("run").exists()

    impasto("resume", folder, "--detach")
    ranks = wait_for(lambda: ranks_of(folder)[1:] and ranks_of(folder))
    psutil.Process(state_of(folder).started.pid).kill()
    wait_for(lambda: not any(is_running(rank.pid) for rank in ranks))


def test_a_torch_without_distributed_refuses_several_gpus(impasto, job, tmp_path):
    variables = with_fault(tmp_path, NO_DISTRIBUTED)
    result = impasto("train", *job("run", *TWO), status=2, env=variables)
    assert "built without torch.distributed" in result.stderr
