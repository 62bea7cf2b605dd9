import json
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from impasto_backends.detectors import windows
from impasto_backends.detectors.windows import dedicated_in_use_mib, shared_by_process_mib
from impasto_backends.gpu import GpuReading
from impasto_backends.monitor import Monitor
from tests.support.machines import GIB, FakeHost


def readings_and_tools(host):
    monitor = Monitor(host)
    host.ran.clear()
    return monitor.read().gpus, host.ran


def test_amd_on_linux_is_read_from_sysfs_with_no_tool():
    sysfs = {
        "gpu_busy_percent": 0,
        "mem_info_vram_used": 3 * GIB,
        "mem_info_vram_total": 24 * GIB,
        "mem_info_gtt_total": 32 * GIB,
        "hwmon/hwmon4/temp1_input": 61000,
        "hwmon/hwmon4/power1_input": 212500000,
        "hwmon/hwmon4/power1_cap": 0,
        "hwmon/hwmon4/pwm1": 51,
        "hwmon/hwmon4/freq1_input": 2400000000,
    }
    expected = GpuReading(
        load_percent=0,
        memory_used_mib=3072,
        memory_total_mib=24576,
        temperature_c=61,
        power_w=212.5,
        fan_percent=20,
        clock_mhz=2400,
    )
    host = FakeHost().with_amdgpu(0x744C, 110000, 24, **sysfs)
    assert readings_and_tools(host) == ((expected,), [])


def test_an_apu_is_read_in_the_memory_that_it_computes_in():
    sysfs = {"vram_total": GIB, "vram_used": 0, "gtt_total": 64 * GIB, "gtt_used": 9 * GIB}
    files = {f"mem_info_{name}": value for name, value in sysfs.items()}
    (reading,), _ = readings_and_tools(FakeHost().with_amdgpu(0x1586, 110501, 64, **files))
    assert (reading.memory_used_mib, reading.memory_total_mib) == (9216, 65536)


def test_amd_smi_fills_in_for_sysfs_and_each_card_gets_its_own_values():
    static = [{"gpu": n, "bus": {"bdf": f"0000:0{4 - n}:00.0"}} for n in (0, 1)]
    metric = [{"gpu": n, "usage": {"gfx_activity": {"value": 90 + n}}} for n in (0, 1)]
    host = FakeHost().with_amdgpu(0x744C, 110000, 24).with_amdgpu(0x744C, 110000, 24)
    host.with_tool("amd-smi", lambda what, _: json.dumps(static if what == "static" else metric))
    readings, _ = readings_and_tools(host)
    assert readings == (GpuReading(load_percent=91), GpuReading(load_percent=90))


def test_nvml_is_preferred_and_what_it_lacks_is_unknown(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "HandleByUUID": lambda uuid: uuid,
        "MemoryInfo": lambda *_: SimpleNamespace(used=GIB, total=8 * GIB),
        "UtilizationRates": lambda _: SimpleNamespace(gpu=0),
        "Temperature": lambda *_: 40,
        "PowerUsage": lambda _: 35500,
    } | dict.fromkeys(("EnforcedPowerLimit", "FanSpeed", "ClockInfo"), unsupported)
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
    host = FakeHost().with_nvidia("4060", "8.9", "580.65", 8192, **{"utilization.gpu": "12 %"})
    assert readings_and_tools(host)[0] == (GpuReading(load_percent=12, memory_total_mib=8192),)

    host.nvml = lambda: pynvml
    expected = GpuReading(
        load_percent=0, memory_used_mib=1024, memory_total_mib=8192, temperature_c=40, power_w=35.5
    )
    assert readings_and_tools(host) == ((expected,), [])


def test_amd_on_windows_is_read_from_the_systems_counters():
    host = FakeHost("windows").with_adapter("RX", 0x744C, 24).with_adapter("iGPU", 0x164E, 1)
    for key, luid in (("{now}", 0x1ABCD), ("{last boot}", 0x999)):
        values = {"VendorId": 0x1002, "DeviceId": 0x744C, "AdapterLuid": luid}
        host.registry[rf"{windows.DIRECTX}\{key}"] = values
    card, other = "luid_0x00000000_0x0001ABCD_phys_0", "luid_0x00000000_0x00000007_phys_0"
    host.counter_values = {
        windows.MEMORY_COUNTER: {card: 5.0 * GIB, other: 1.0 * GIB},
        windows.LOAD_COUNTER: {
            f"pid_1_{card}_eng_2_engtype_Compute": 60.0,
            f"pid_2_{card}_eng_2_engtype_Compute": 15.0,
            f"pid_2_{card}_eng_0_engtype_3D": 20.0,
            f"pid_2_{other}_eng_0_engtype_3D": 99.0,
        },
    }
    assert Monitor(host).read().gpus == (
        GpuReading(load_percent=75, memory_used_mib=5120, memory_total_mib=24576),
        GpuReading(memory_total_mib=1024),
    )


def counted(device_id):
    host = FakeHost("windows").with_adapter("Radeon", device_id, 4)
    adapter = {"VendorId": 0x1002, "DeviceId": device_id, "AdapterLuid": 0x1ABCD}
    host.registry[rf"{windows.DIRECTX}\{{now}}"] = adapter
    card, other = "luid_0x00000000_0x0001ABCD_phys_0", "luid_0x00000000_0x00000007_phys_0"
    host.counter_values = {
        windows.MEMORY_COUNTER: {card: 3.0 * GIB, other: 1.0 * GIB},
        windows.SHARED_COUNTER: {card: 20.0 * GIB, other: 1.0 * GIB},
        windows.PROCESS_SHARED_COUNTER: {
            f"pid_81_{card}": 2.0 * GIB,
            f"pid_81_{other}": 0.5 * GIB,
            f"pid_812_{card}": 7.0 * GIB,
            f"pid_4_{card}": 0.0,
        },
    }
    return host


def test_windows_tells_what_all_programs_use_and_what_one_has_in_shared_memory():
    host = counted(0x744C)
    (card,) = Monitor(host).gpus
    assert dedicated_in_use_mib(host, card) == 3072
    assert [shared_by_process_mib(host, pid) for pid in (81, 812, 4, 8)] == [2560, 7168, 0, None]
    host.system = "linux"
    assert (dedicated_in_use_mib(host, card), shared_by_process_mib(host, 81)) == (None, None)
    host.system, host.counter_values = "windows", {}
    assert (dedicated_in_use_mib(host, card), shared_by_process_mib(host, 81)) == (None, None)


@pytest.mark.parametrize(("device_id", "gib"), [(0x1586, 23), (0x744C, 3)])
def test_shared_memory_counts_as_used_on_integrated_graphics_alone(device_id, gib):
    assert Monitor(counted(device_id)).read().gpus[0].memory_used_mib == gib * 1024


def test_the_processors_load_is_unknown_until_some_time_has_passed(monkeypatch):
    clock = SimpleNamespace(now=0.0, user=10.0, idle=50.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(psutil, "cpu_times", lambda: SimpleNamespace(**vars(clock)))
    monitor = Monitor(FakeHost(), [])
    assert monitor.read().cpu_percent is None
    clock.now, clock.user, clock.idle = 1.0, 11.0, 53.0
    snapshot = monitor.read()
    assert snapshot.cpu_percent == 25
    assert 0 < snapshot.ram_used_mib < snapshot.ram_total_mib
