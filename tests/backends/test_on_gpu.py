"""Holds doctor, the monitor and the probe against torch and nvidia-smi. Run with -s to see them."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from impasto.machine.probe import Check, self_test
from impasto_backends.monitor import Monitor
from tests.support.probing import measure

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA card"),
]
MIB = 2**20


@pytest.fixture(scope="module", autouse=True)
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device")
    return torch


def nvidia_smi(uuid, *fields):
    query = [f"--id={uuid}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(["nvidia-smi", *query], text=True).strip().split(", ")


def uuid_of_device_0(torch):
    return f"GPU-{torch.cuda.get_device_properties(0).uuid}"


def test_doctor_agrees_with_torch_and_nvidia_smi(torch, impasto):
    started = time.perf_counter()
    print(impasto("doctor").stdout, f"took {time.perf_counter() - started:.2f} s")
    said = json.loads(impasto("doctor", "--json").stdout)
    print(said)
    card = torch.cuda.get_device_properties(0)
    driver, memory = nvidia_smi(uuid_of_device_0(torch), "driver_version", "memory.total")

    assert said["recommended"]["backend"] == said["engine"]["backend"] == "cuda"
    gpu = said["gpus"][said["recommended"]["gpu"]]
    assert (gpu["name"], gpu["arch"]) == (card.name, f"sm_{card.major}{card.minor}")
    assert (gpu["driver"], gpu["memory_mib"], gpu["integrated"]) == (driver, int(memory), False)
    assert gpu["memory_mib"] == pytest.approx(card.total_memory / MIB, rel=0.05)


@pytest.mark.parametrize("through_nvml", [True, False])
def test_the_monitor_follows_the_card(torch, through_nvml, monkeypatch):
    if not through_nvml:
        monkeypatch.setattr("impasto_backends.host.Host.nvml", lambda self: None)
    uuid = uuid_of_device_0(torch)
    monitor = Monitor()
    index = [gpu.uuid for gpu in monitor.gpus].index(uuid)
    matrix = torch.randn(8192, 8192, device="cuda")
    (matrix @ matrix).sum().item()
    torch.cuda.empty_cache()
    before = monitor.read().gpus[index]
    ballast = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")

    started = time.perf_counter()
    snapshot = monitor.read()
    seconds = time.perf_counter() - started
    fields = ("memory.used", "memory.total", "temperature.gpu", "power.limit", "fan.speed")
    used, total, temperature, limit, fan = nvidia_smi(uuid, *fields)
    print(f"\n{snapshot}\ntook {seconds * 1000:.1f} ms;", used, total, temperature, limit, fan)
    reading = snapshot.gpus[index]
    assert reading.memory_used_mib - before.memory_used_mib == pytest.approx(1024, abs=64)
    assert reading.memory_used_mib == pytest.approx(int(used), abs=16)
    assert reading.memory_total_mib == pytest.approx(int(total), abs=1)
    assert reading.temperature_c == pytest.approx(float(temperature), abs=10)
    assert reading.power_limit_w == (None if "N/A" in limit else pytest.approx(float(limit)))
    assert (reading.fan_percent is None) == ("N/A" in fan)

    until = time.monotonic() + 2
    while time.monotonic() < until:
        (matrix @ matrix).sum().item()
    for _ in range(50):
        matrix @ matrix
    busy = monitor.read().gpus[index]
    torch.cuda.synchronize()
    print(f"under load: {busy}")
    assert busy.load_percent > 50
    assert busy.power_w > 0
    assert busy.clock_mhz > 0
    del ballast


def report_device(policy):
    import torch

    return f"{torch.cuda.device_count()} {torch.cuda.get_device_name(0)}"


def poison_the_process(policy):
    import torch

    torch.zeros(4, device="cuda")[torch.tensor([10**6], device="cuda")].sum().item()


def test_the_probe_finds_what_the_card_can_do(torch, monkeypatch):
    started = time.perf_counter()
    measured = self_test(Path(sys.executable), "cuda", None)
    print(f"\n{measured.policy}\ntook {time.perf_counter() - started:.1f} s")
    print(*measured.results.items(), *measured.notices, sep="\n")
    assert all(result.passed for result in measured.results.values())
    assert measured.policy.cudnn
    assert measured.policy.graphs
    if torch.cuda.get_device_capability(0) >= (8, 0):
        assert measured.policy.dtypes[0] == "bf16"
        assert {"flash", "efficient", "math"} <= set(measured.policy.attention)

    root = str(Path(__file__).parents[2])
    monkeypatch.setenv("PYTHONPATH", root, prepend=":" if sys.platform != "win32" else ";")
    here = "tests.backends.test_on_gpu"
    extra = [Check("poison", f"{here}:poison_the_process"), Check("next", f"{here}:report_device")]
    results = measure(Path(sys.executable), "cuda", None, extra=extra).results
    print(results["poison"], results["next"], sep="\n")
    assert not results["poison"].passed
    assert results["next"].detail == f"1 {torch.cuda.get_device_name(0)}"


def test_a_policy_decides_the_kernels_and_a_cap_holds(torch):
    from impasto.engine.device.policy import KERNELS, apply_policy, cap_memory
    from impasto_backends.activation import plan_activation
    from impasto_backends.diagnosis import OutOfMemory, diagnose
    from impasto_backends.host import Host
    from impasto_backends.zluda import ZludaBackend

    def kernel_in_use():
        heads = torch.randn(1, 4, 256, 64, device="cuda", dtype=torch.half, requires_grad=True)
        name = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).grad_fn.name()
        return next((k for k in ("cudnn", "flash", "efficient") if k in name.lower()), "math")

    policy = plan_activation(Host(), "cuda", None).policy
    try:
        for kernel in (name for name in reversed(policy.attention) if name in KERNELS):
            device = apply_policy(policy, kernel)
            assert kernel_in_use() == kernel
        apply_policy(ZludaBackend().policy(Host(), None))
        assert (kernel_in_use(), torch.backends.cudnn.enabled) == ("math", False)

        torch.cuda.empty_cache()
        assert cap_memory(device, 2.0, None) == 2048 * MIB
        torch.empty(512 * MIB, dtype=torch.uint8, device=device)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            torch.empty(3072 * MIB, dtype=torch.uint8, device=device)
        assert isinstance(diagnose(str(caught.value)), OutOfMemory)
    finally:
        cap_memory(apply_policy(policy), None, None)
