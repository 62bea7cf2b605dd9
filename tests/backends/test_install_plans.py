"""From a machine to what is installed on it."""

# ruff: noqa: E501 (one machine to a line)

from pathlib import Path

import pytest

from impasto_backends import rocm
from impasto_backends.detection import find_gpus
from impasto_backends.registry import get_backend, recommend
from impasto_installers.environments import new_folder
from impasto_system.errors import Refused
from tests.support.machines import FakeHost, hipinfo

CU126, CU128, CU130 = "torch==2.14.0+cu126", "torch==2.11.0+cu128", "torch==2.14.0+cu130"
CPU, XPU, ORG = "torch==2.13.0", "torch==2.14.0+xpu", "torch==2.13.0+rocm7.2"
ZLUDA = "torch==2.7.1+cu118"
IGPU = ("AMD Radeon(TM) Graphics", "gfx1036", 48, True)


def amd(arch):
    return f"torch[device-{arch}]==2.14.0+rocm10.1.0"


def linux(**options):
    return FakeHost("linux", **options)


def windows(**options):
    return FakeHost("windows", **options)


def two_nvidia(host):
    return host.with_nvidia("1080", "6.1", "580.65", 8192).with_nvidia(
        "3090", "8.6", "580.65", 24576
    )


# fmt: off
MACHINES = {
    "no card": (linux(), "cpu", None, CPU),
    "RTX 4090, driver 580": (linux().with_nvidia("4090", "8.9", "580.65.06", 24564), "cuda", 0, CU130),
    "RTX 3060, driver 550": (linux().with_nvidia("3060", "8.6", "550.90.07", 12288), "cuda", 0, CU126),
    "RTX 2060, driver 610": (windows().with_nvidia("2060", "7.5", "610.62", 6144), "cuda", 0, CU130),
    "Pascal, new driver": (windows().with_nvidia("1080", "6.1", "581.15", 8192), "cuda", 0, CU126),
    "Volta, new driver": (linux().with_nvidia("V100", "7.0", "580.65.06", 16384), "cuda", 0, CU126),
    "RTX 5090, driver 580": (linux().with_nvidia("5090", "12.0", "580.95.05", 32607), "cuda", 0, CU130),
    "RTX 5080, driver 572": (windows().with_nvidia("5080", "12.0", "572.16", 16303), "cuda", 0, CU128),
    "RTX 5080, driver 566": (windows().with_nvidia("5080", "12.0", "566.36", 16303), "cpu", None, CPU),
    "driver 527, Windows": (windows().with_nvidia("3080", "8.6", "527.56", 10240), "cpu", None, CPU),
    "driver 525, Linux": (linux().with_nvidia("3080", "8.6", "525.105.17", 10240), "cuda", 0, CU126),
    "driver without compute_cap": (linux().with_nvidia("970", None, "470.57.02", 4096), "cpu", None, CPU),
    "driver without driver_version": (linux().with_nvidia("4070", "8.9", None, 12282), "cuda", 0, CU130),
    "Kepler": (linux().with_nvidia("K80", "3.7", "535.54.03", 11441), "cpu", None, CPU),
    "unified memory": (linux(arm=True).with_nvidia("GB10", "12.1", "580.95.05", None), "cuda", 0, CU130),
    "NVIDIA with no driver": (linux().with_pci(0x10DE, 0x2684), "cpu", None, CPU),
    "two NVIDIA cards": (two_nvidia(linux()), "cuda", 1, CU130),
    "the larger one hidden": (two_nvidia(linux(CUDA_VISIBLE_DEVICES="0")), "cuda", 0, CU126),
    "all hidden": (two_nvidia(linux(CUDA_VISIBLE_DEVICES="")), "cpu", None, CPU),
    "WSL": (linux(WSL_DISTRO_NAME="Ubuntu").with_nvidia("4070", "8.9", "576.02", 12282, tool="/usr/lib/wsl/lib/nvidia-smi"), "cuda", 0, CU126),
    "NVIDIA laptop with a Radeon iGPU": (linux().with_amdgpu(0x15BF, 110003, 16).with_nvidia("4060", "8.9", "580.65", 8188), "cuda", 0, CU130),
    "RX 7900 XTX, Linux": (linux().with_amdgpu(0x744C, 110000, 24), "rocm", 0, amd("gfx1100")),
    "RX 9070 after an iGPU": (linux().with_amdgpu(0x13C0, 100306, 32).with_amdgpu(0x7550, 120001, 16), "rocm", 1, amd("gfx1201")),
    "RX 6700 XT, Linux": (linux().with_amdgpu(0x73DF, 100301, 12), "rocm", 0, amd("gfx1031")),
    "a lone APU": (linux().with_amdgpu(0x1586, 110501, 96), "rocm", 0, amd("gfx1151")),
    "MI300, told by its driver": (linux().with_amdgpu(0x74A1, 90402, 192), "rocm", 0, amd("gfx942")),
    "a card newer than the table": (linux().with_amdgpu(0x7777, 130001, 32), "rocm", 0, amd("gfx1301")),
    "Vega, old kernel": (linux().with_amdgpu(0x687F, None, 8), "cpu", None, CPU),
    "RX 5700, old kernel": (linux().with_amdgpu(0x731F, None, 8), "rocm", 0, amd("gfx1010")),
    "Radeon 610M, Windows": (windows().with_adapter("Radeon", 0x1506, 1), "rocm", 0, amd("gfx1036")),
    "Ryzen 3400G, Windows": (windows().with_adapter("Vega 11", 0x15D8, 2), "cpu", None, CPU),
    "Ryzen 5825U, Windows": (windows().with_adapter("Radeon", 0x15E7, 1), "cpu", None, CPU),
    "RX 580, Linux": (linux().with_amdgpu(0x67DF, 80003, 8), "cpu", None, CPU),
    "RX 7800 XT, Windows": (windows().with_adapter("RX 7800 XT", 0x747E, 16), "rocm", 0, amd("gfx1101")),
    "RX 6600 with an SDK": (windows().with_adapter("RX 6600", 0x73FF, 8).with_hip_sdk("6.2"), "rocm", 0, amd("gfx1032")),
    "a larger iGPU first": (windows().with_tool("hipInfo", hipinfo(IGPU, ("RX 9060", "gfx1200", 8, False))), "rocm", 1, amd("gfx1200")),
    "a card taken out": (windows().with_adapter("RX 7900", 0x744C, 24, present=False).with_adapter("RX 7600", 0x7480, 8), "rocm", 0, amd("gfx1102")),
    "RX 580, Windows": (windows().with_adapter("RX 580", 0x67DF, 8).with_hip_sdk("5.7"), "cpu", None, CPU),
    "Vega beside an iGPU": (windows().with_adapter("Radeon", 0x164E, 1).with_adapter("Vega", 0x687F, 8).with_hip_sdk("6.1"), "zluda", 1, ZLUDA),
    "a card that the user names": (windows(preferences={"arch": "gfx1101"}).with_adapter("New", 0x7777, 16), "rocm", 0, amd("gfx1101")),
    "Arc B580, Windows": (windows().with_adapter("Intel(R) UHD Graphics 770", 0xA780, 2, 0x8086).with_adapter("Intel(R) Arc(TM) B580 Graphics", 0xE20B, 12, 0x8086), "xpu", 1, XPU),
    "Arc A770, Linux": (linux().with_pci(0x8086, 0x56A0, "0000:03:00.0"), "xpu", 0, XPU),
    "Intel UHD alone": (linux().with_pci(0x8086, 0x9BC4, "0000:00:02.0"), "cpu", None, CPU),
    "a virtual adapter": (windows().with_adapter("VMware SVGA 3D", 0x0405, 1, 0x15AD), "cpu", None, CPU),
    "Apple silicon": (FakeHost("macos", arm=True), "mps", 0, CPU),
}
# fmt: on


def plan_for(host, backend):
    card = next(choice.card for choice in recommend(host) if choice.backend == backend)
    return get_backend(backend).install_plan(host, card)


@pytest.mark.parametrize(("host", "backend", "gpu", "requirement"), MACHINES.values(), ids=MACHINES)
def test_a_machine_gets_its_plan(host, backend, gpu, requirement):
    choices = recommend(host)
    plan = plan_for(host, choices[0].backend)
    assert (choices[0].backend, choices[0].gpu, plan.requirement) == (backend, gpu, requirement)
    assert plan.problems == ()
    assert choices[-1].backend == "cpu"
    build = requirement.partition("+")[2]
    if "[" in requirement:
        assert plan.index == "https://stable.repo.amd.com/rocm/whl-next/"
    elif backend != "mps":
        assert plan.index == f"https://download.pytorch.org/whl/{build or 'cpu'}"


def test_windows_offers_rocm_and_then_zluda():
    host = windows().with_adapter("RX 7900", 0x744C, 24)
    assert [choice.backend for choice in recommend(host)] == ["rocm", "zluda", "cpu"]
    assert plan_for(host, "rocm").fallback is None


@pytest.mark.parametrize(("target", "fallback"), [(110000, ORG), (100301, ORG), (110003, None)])
def test_linux_falls_back_to_pytorchs_wheel_where_that_can_run(target, fallback):
    plan = plan_for(linux().with_amdgpu(0x7777, target, 8), "rocm")
    assert (plan.fallback and plan.fallback.requirement) == fallback


def test_an_unknown_card_asks_for_its_architecture():
    (problem,) = plan_for(windows().with_adapter("New", 0x7777, 16), "rocm").problems
    assert "--arch" in problem.remedy


def test_a_named_architecture_never_overrules_a_known_one(home):
    with pytest.raises(Refused, match="only gfx1100"):
        find_gpus(linux(preferences={"arch": "gfx1030"}).with_amdgpu(0x744C, 110000, 24))
    (home / "hardware.toml").write_text('[preferences]\narch = "gfx1030"')
    assert find_gpus(linux().with_amdgpu(0x744C, 110000, 24))[0].arch == "gfx1100"


@pytest.mark.parametrize("backend", ["cuda", "rocm", "zluda", "mps", "xpu"])
@pytest.mark.parametrize("system", ["linux", "windows", "macos"])
def test_every_backend_answers_without_its_card(backend, system):
    plan = get_backend(backend).install_plan(FakeHost(system), None)
    assert plan.backend == backend
    assert plan.problems


def notes_on_windows(monkeypatch, folder="/short", **registry):
    monkeypatch.setenv("IMPASTO_HOME", folder)
    host = windows().with_adapter("RX 9060", 0x7590, 16)
    host.registry[rocm.WINDOWS_VERSION] = host.registry[rocm.FILE_SYSTEM] = registry
    return " ".join(plan_for(host, "rocm").notes)


def test_windows_10_is_told_that_amd_does_not_support_it(monkeypatch):
    assert "Windows 11 only" in notes_on_windows(monkeypatch, CurrentBuildNumber="19045")
    assert notes_on_windows(monkeypatch, CurrentBuildNumber="26200") == ""


def test_a_folder_too_deep_for_rocms_files_is_named_before_the_download(monkeypatch):
    deepest = (
        "Lib/site-packages/_rocm_sdk_libraries/bin/hipblaslt/library/gfx1200/TensileLibrary_B8B8_B8B8"
        "_HA_Bias_SAB_SCD_SAV_UA_Type_B8B8_HPA_Contraction_l_Alik_Bljk_Cijk_Dijk_gfx1200.dat.zlib"
    )
    outcomes = set()
    for letters in range(45, 60):
        said = notes_on_windows(monkeypatch, "/" + "x" * letters)
        is_too_long = len(str(Path(new_folder("rocm"), deepest))) > 259
        assert ("IMPASTO_HOME" in said) == is_too_long
        outcomes.add(is_too_long)
    assert outcomes == {False, True}
    assert notes_on_windows(monkeypatch, "/" + "x" * 99, LongPathsEnabled=1) == ""
