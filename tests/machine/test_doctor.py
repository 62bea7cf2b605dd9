import json
import os
import sys
from pathlib import Path

import pytest

from impasto.machine.doctor import examine, write_report
from impasto_installers.environments import log_file
from tests.support.machines import FakeHost, hipinfo


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="a real card would be listed instead")
def test_the_command_reads_the_tools_on_the_path(impasto, tmp_path):
    devices = ("Radeon Graphics", "gfx1036", 30, True), ("Radeon RX 7600", "gfx1102", 8, False)
    tool = tmp_path / "hipInfo"
    tool.write_text(f"#!/bin/sh\necho '{hipinfo(*devices)}'\n", newline="")
    tool.chmod(0o755)
    environ = {k: v for k, v in os.environ.items() if "VISIBLE" not in k} | {"PATH": str(tmp_path)}

    said = json.loads(impasto("doctor", "--json", env=environ).stdout)
    keys = ("name", "arch", "memory_mib", "integrated")
    assert [[gpu[key] for key in keys] for gpu in said["gpus"][:2]] == [
        ["Radeon Graphics", "gfx1036", 30720, True],
        ["Radeon RX 7600", "gfx1102", 8192, False],
    ]
    assert (said["recommended"]["backend"], said["recommended"]["gpu"]) == ("rocm", 1)
    assert set(said["gpus"][1]["live"].values()) == {None}

    words = impasto("doctor", "--report", tmp_path / "report.json", env=environ).stdout
    assert "Recommended: rocm on GPU 1" in words
    assert "temperature unknown" in words
    assert json.loads((tmp_path / "report.json").read_text())["gpus"] == said["gpus"]


def test_a_broken_hardware_file_is_one_message(impasto, home):
    (home / "hardware.toml").write_text("[amd")
    result = impasto("doctor", "--json", status=2)
    assert "hardware.toml" in json.loads(result.stdout)["error"]["cause"]


def hung(host, tool):
    host.unresponsive.add(tool)
    return host


@pytest.mark.parametrize(
    ("host", "said"),
    [
        (FakeHost().with_pci(0x10DE, 0x2684), "driver does not answer"),
        (FakeHost().with_pci(0x1002, 0x744C), "/dev/kfd is missing"),
        (FakeHost().with_nvidia("3080", "8.6", "470.57", 10240), "needs driver 525.60.13"),
        (FakeHost().with_amdgpu(0x67DF, 80003, 8), "cannot train on this system"),
        (FakeHost().with_amdgpu(0x1638, 90012, 2), "no build for GPU 0"),
        (FakeHost("windows").with_adapter("RX 580", 0x67DF, 8), "try all the same"),
        (FakeHost(HIP_VISIBLE_DEVICES="-1").with_amdgpu(0x744C, 110000, 24), "hides GPU 0"),
        (FakeHost(HSA_OVERRIDE_GFX_VERSION="1").with_amdgpu(0x744C, 110000, 24), "better removed"),
        (FakeHost("windows").with_adapter("Vega", 0x687F, 8), "needs AMD's HIP SDK"),
        (FakeHost("windows").with_adapter("x", 0x744C, 0, ProviderName="Microsoft"), "Adrenalin"),
        (FakeHost("windows").with_cpp_runtime(None), "Visual C++"),
        (hung(FakeHost(), "nvidia-smi"), "nvidia-smi did not answer"),
    ],
)
def test_what_stands_in_the_way_is_said_once(host, said):
    findings = examine(host)
    assert sum(said in str(each) for each in (*findings.problems, *findings.notes)) == 1


def test_the_report_holds_nothing_private(tmp_path):
    token = "hf_" + "a1B2" * 8
    host = FakeHost(
        USER="marguerite",
        HOME="/srv/painters",
        HIP_PATH=r"C:\Users\Léa Dubois\hip",
        TORCH_HOME="/srv/painters/torch",
        MIOPEN_USER_DB_PATH="/data/Marguerite_old/db",
        IMPASTO_API_KEY="short",
        MY_PASSWORD="correct horse",
        CUDA_VISIBLE_DEVICES="GPU-a0000000-0000-0000-0000-000000000000",
    ).with_nvidia("RTX 4090", "8.9", "580.65", 24564)
    host.files[log_file()] = (
        f"index https://ann:pa55@mirror.invalid/simple?token=t0k3n&x=1\n{token}\ncorrect horse\n"
    )
    write_report(host, examine(host), tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text("utf-8")
    private = ["marguerite", "painters", "dubois", "short", "horse", "pa55", "t0k3n", "a0000000"]
    assert [word for word in (*private, token.lower()) if word in text.lower()] == []
    report = json.loads(text)
    assert report["gpus"][0]["name"] == "RTX 4090"
    assert report["variables"]["HIP_PATH"] == r"C:\Users\<user>\hip"
    assert "mirror.invalid" in report["setup_log"][0]


def test_a_report_replaces_only_an_earlier_report(tmp_path, impasto):
    report, other = tmp_path / "report.json", tmp_path / "cat.safetensors"
    other.write_text("mine")
    assert "already exists" in impasto("doctor", "--report", other, status=2).stderr
    assert other.read_text() == "mine"
    for _ in range(2):
        impasto("doctor", "--report", report)
    impasto("doctor", "--report", other, "--overwrite")
    assert "gpus" in json.loads(other.read_text())
