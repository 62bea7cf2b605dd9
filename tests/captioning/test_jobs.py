"""Whole jobs in their own process, as the window starts them."""

import dataclasses
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from impasto.captioning import job as jobs
from impasto.captioning.request import CaptionRequest
from impasto.captioning.routing import CPU, CUDA, choose_route
from impasto.runs.processes.queue import Place
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from impasto_installers.engines import Engine

pytestmark = pytest.mark.slow


@pytest.fixture
def start(pictures, tagger, tmp_path, monkeypatch):
    shutil.copy(
        Path(__file__).parents[1] / "support" / "faulty_gpu.py", tmp_path / "sitecustomize.py"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ASKED", str(tmp_path / "asked"))

    def start(backend, fault, **options):
        monkeypatch.setenv("FAULT", fault)
        engine = Engine(Path(sys.executable), backend, None, "card-0", "GPU")
        monkeypatch.setattr(jobs, "choose_engine", lambda *_: engine)
        request = CaptionRequest(folder=pictures, captioner="tags", model=str(tagger), **options)
        return jobs.start_job(request)

    return start


def assert_all_captioned(status, pictures):
    assert (status.outcome, status.error) == ("finished", None)
    assert (status.written, status.kept) == (["a.png", "b.png", "c.png"], 0)
    texts = [file.read_text() for file in sorted(pictures.glob("*.txt"))]
    assert texts == ["red theme\n", "red theme\n", "blue theme\n"]


def test_under_zluda_the_cuda_provider_is_never_created(start, pictures, tmp_path):
    status = start("zluda", "load").wait(120)
    assert_all_captioned(status, pictures)
    assert (tmp_path / "asked").read_text().split() == [CPU]
    assert status.notices == [status.provider_line]
    assert status.provider_line.startswith(f"Running on the CPU ({CPU}), because")
    assert "ZLUDA" in status.provider_line


@pytest.mark.parametrize("backend", ["cuda", "rocm", "zluda", "mps", "xpu", "cpu"])
def test_only_a_backend_with_working_cudnn_gets_a_gpu_provider(backend):
    policy = get_backend(backend).policy(Host(), None)
    assert choose_route(policy).provider == (CUDA if backend == "cuda" else CPU)
    assert choose_route(dataclasses.replace(policy, cudnn=False)).provider == CPU


@pytest.mark.parametrize(
    ("fault", "began_on_gpu", "last_line"),
    [
        ("none", True, f"GPU ({CUDA}), because cuDNN works under NVIDIA CUDA."),
        ("absent", False, f"CPU ({CPU}), because this build of onnxruntime has no {CUDA}."),
        ("libraries", False, f"CPU ({CPU}), because {CUDA} could not load its libraries."),
        ("load", False, "did not start: CUDNN failure 4000: CUDNN_STATUS_INTERNAL_ERROR."),
        ("run", True, "failed in mid-job: CUDNN failure 4000: CUDNN_STATUS_INTERNAL_ERROR."),
        ("crash", True, f"CPU ({CPU}), because {CUDA} crashed."),
    ],
)
def test_a_failing_provider_gives_way_to_the_cpu(start, pictures, fault, began_on_gpu, last_line):
    status = start("cuda", fault, mode="append").wait(240)
    assert_all_captioned(status, pictures)
    assert status.provider_line.endswith(last_line)
    assert status.notices[0].startswith("Running on the GPU") == began_on_gpu


def test_a_card_that_is_training_is_left_alone(start, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs.queue, "places", lambda: [Place(None, "card-0", 0)])
    assert "a run is training on the GPU" in start("cuda", "none").wait(120).provider_line
    assert CUDA not in (tmp_path / "asked").read_text()


def test_a_crash_on_the_cpu_is_an_error(start):
    status = start("cpu", "crash anywhere").wait(120)
    assert (status.outcome, status.written) == ("failed", ["a.png"])
    assert "exit code 139" in status.error.cause


def test_cancel_interrupts_the_model_and_the_next_job_goes_on(start):
    job, deadline = start("cpu", "stall", mode="replace"), time.monotonic() + 120
    while not job.poll().written:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    job.cancel()
    status = job.wait(120)
    assert (status.outcome, status.written, status.done, status.total) == (
        "cancelled",
        ["a.png"],
        1,
        3,
    )
    status = start("cpu", "none", mode="replace").wait(120)
    assert (status.outcome, status.written, status.kept) == ("finished", ["b.png", "c.png"], 1)


def test_the_front_loads_nothing_heavy():
    code = "import sys, impasto.captioning.job; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"onnxruntime", "onnx", "torch", "tokenizers"} & set(loaded)
