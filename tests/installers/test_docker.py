import json
import os
import shutil
import subprocess

import pytest

from tests.support.checkout import ROOT

pytestmark = pytest.mark.heavy


def _compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version", "--short"], capture_output=True)
            if version.returncode == 0 and not version.stdout.startswith(b"1."):
                return command
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up("needs Docker Compose 2 or later; .ci/run installs it")


def config(*overlays, **variables):
    files = [f"--file=compose{overlay}.yaml" for overlay in ("", *overlays)]
    return subprocess.run(
        [*_compose(), *files, "config", "--format=json"],
        cwd=ROOT / "installers/docker",
        env={name: os.environ[name] for name in ("PATH", "HOME")} | variables,
        capture_output=True,
        text=True,
    )


def service(*overlays, **variables):
    result = config(*overlays, IMPASTO_WORKSPACE="/my pictures", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]["impasto"]


def test_state_and_models_outlive_the_container():
    found = service()
    assert {volume["target"]: volume["source"] for volume in found["volumes"]} == {
        "/workspace": "/my pictures",
        "/state": "state",
        "/state/cache": "cache",
        "/models": "models",
    }
    assert (ROOT / found["build"]["context"] / found["build"]["dockerfile"]).is_file()


def test_cuda_overlay_asks_for_the_cards():
    [devices] = service(".cuda")["deploy"]["resources"]["reservations"]["devices"]
    assert devices["driver"] == "nvidia"


def test_rocm_overlay_passes_devices_and_their_group():
    found = service(".rocm", RENDER_GID="109")
    assert [device["source"] for device in found["devices"]] == ["/dev/kfd", "/dev/dri"]
    assert found["group_add"] == ["video", "109"]


def test_missing_variable_says_what_to_set():
    result = config(".rocm", IMPASTO_WORKSPACE="/pictures")
    assert result.returncode != 0
    assert "stat -c %g /dev/kfd" in result.stderr
