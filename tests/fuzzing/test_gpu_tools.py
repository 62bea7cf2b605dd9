"""Whatever a GPU tool prints, each value is sound or unknown."""

import re
from dataclasses import asdict

import pytest

from impasto_backends.detection import find_gpus
from impasto_backends.detectors import kfd
from impasto_backends.hip_sdk import find_hip_sdk
from impasto_backends.monitor import Monitor
from impasto_backends.registry import recommend
from tests.support import machines
from tests.support.machines import FakeHost
from tests.support.mutations import as_json, changed, reworded, survives

NVIDIA = (
    "index, uuid, name, pci.bus_id, memory.total [MiB], driver_version, compute_cap, power.draw\n"
    "0, GPU-1, RTX 4060, 00000000:21:00.0, 8188 MiB, 580.65, 8.9, 84.2 W\n"
)
AMD = {
    "gpu": 0,
    "asic": {"market_name": "Card", "target_graphics_version": "gfx1101", "device_id": "0x1234"},
    "bus": {"bdf": "0000:03:00.0"},
    "vram": {"size": {"value": 16368, "unit": "MB"}},
    "mem_usage": {"used_vram": {"value": 12}},
    "usage": {"gfx_activity": 7},
}
ROCM = {
    "card0": {
        "Card Series": "Navi 21",
        "GFX Version": "gfx1030",
        "PCI Bus": "0000:03:00.0",
        "VRAM Total Memory (B)": "17163091968",
        "GPU use (%)": "3",
    },
    "system": {"Driver version": "6.8.5"},
}
OUTPUTS = {
    "nvidia-smi": lambda rng: reworded(rng, NVIDIA),
    "amd-smi": lambda rng: as_json(changed(rng, {"gpu_data": [AMD]})),
    "rocm-smi": lambda rng: as_json(changed(rng, ROCM)),
    "rocminfo": lambda rng: reworded(rng, machines.rocminfo("gfx1201", "Card", 0x1234, 2**24)),
    "hipInfo": lambda rng: reworded(rng, machines.hipinfo(("Card", "gfx1100", 24, False))),
}


def assert_sound(host):
    try:
        gpus = find_gpus(host)
        readings, choices = Monitor(host, gpus).read().gpus, recommend(host, gpus)
    except Exception as error:
        raise AssertionError("Not even a refusal is right here.") from error
    assert choices[-1].backend == "cpu"
    for gpu, reading in zip(gpus, readings, strict=True):
        assert re.fullmatch(r"|gfx\d{1,2}[0-9a-f]{2}|sm_\d{2,3}", gpu.arch or "", re.ASCII)
        assert gpu.memory_mib is None or gpu.memory_mib > 0
        for value in (*asdict(gpu).values(), *asdict(reading).values()):
            assert not isinstance(value, int | float) or abs(value) < 1e20
            assert not isinstance(value, int) or value >= 0
            assert not isinstance(value, str) or (value.isprintable() and len(value) <= 200)


@pytest.mark.parametrize("tool", OUTPUTS)
def test_any_output_of_a_tool(tool):
    survives(OUTPUTS[tool], lambda text: assert_sound(FakeHost().with_tool(tool, text)))


def test_any_content_of_sysfs():
    def machine(rng):
        sysfs = {"product_name": "Card", "gpu_busy_percent": 3, "mem_info_vram_used": 2**20}
        files = FakeHost().with_amdgpu(0x1234, 110000, 24, **sysfs).files
        path = rng.choice([*files, *[kfd.NODES / "1/properties"] * len(files)])
        return files | {path: reworded(rng, files[path])}

    survives(machine, lambda files: assert_sound(FakeHost().with_files("/", files)))


def test_any_values_in_the_registry():
    def registry(rng):
        keys = FakeHost("windows").with_adapter("Card", 0x744C, 24, DriverVersion="32.0").registry
        ids = {"VendorId": 0x1002, "DeviceId": 0x744C, "AdapterLuid": 7}
        keys[r"SOFTWARE\Microsoft\DirectX\{1}"] = ids
        values = keys[rng.choice(list(keys))]
        values[rng.choice(list(values))] = rng.choice(
            (None, "", "x", "9" * 400, "a\0b", ["x"], 0, 2**64 - 1, b"", rng.randbytes(3000))
        )
        return keys

    def read(keys):
        host = FakeHost("windows").with_adapter("Card", 0x744C, 24)
        host.registry = keys
        assert_sound(host)

    survives(registry, read, share=0.5)


def test_any_names_in_the_hip_sdk():
    def names(rng):
        usual = ["6.2", "hiprtc0602.dll", "C:/ROCm/6.2"]
        place = rng.randrange(3)
        # No file system has longer names, or these characters.
        usual[place] = re.sub("[\0\ud800]", "", reworded(rng, usual[place]))[:255]
        return usual

    def read(names):
        folder, hiprtc, variable = names
        host = FakeHost("windows", HIP_PATH=variable)
        host.with_hip_sdk("6.2", hiprtc, folder=f"{machines.PROGRAM_FILES}/AMD/ROCm/{folder}")
        assert re.fullmatch(r"[56]\.\d+", find_hip_sdk(host).version)

    survives(names, read, share=0.5)
