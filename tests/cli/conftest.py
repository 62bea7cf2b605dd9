import subprocess
import sys

import psutil
import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.runs.history import known_runs
from impasto.runs.state import read_state


@pytest.fixture
def job(tiny_model, tmp_path):
    """The arguments of a quick run into a folder of this name."""
    paint_sunsets(tmp_path / "my pictures", 7, ((64, 64), (128, 64)))

    def arguments(name, *assignments, family="ddpm"):
        quick = ["device.backend=cpu", "sample.every=0", "train.batch_size=2", *assignments]
        return [
            *("--model", tiny_model(family), "--data", tmp_path / "my pictures"),
            *("--out", tmp_path / name),
            *(word for assignment in quick for word in ("--set", assignment)),
        ]

    return arguments


@pytest.fixture
def start(home):
    """Start the real command without waiting for it. Nothing that it started outlives the test."""
    processes = []

    def spawn(*arguments):
        command = [sys.executable, "-m", "impasto", *map(str, arguments)]
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.communicate()
    for run in known_runs():
        if run.is_alive():
            psutil.Process(read_state(run).started.pid).kill()
