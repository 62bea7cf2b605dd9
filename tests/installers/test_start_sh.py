"""start.sh for real, in a fresh copy of the project. The packages come from the user's index."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from impasto_installers import interpreters, lock
from impasto_installers.uv import site_packages
from tests.support.checkout import ROOT, copy_checkout

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("start.sh"),
    pytest.mark.skipif(sys.platform == "win32", reason="start.bat has its own tests"),
]
OFFLINE = {"UV_OFFLINE": "1", "UV_NO_CACHE": "1", "PIP_NO_INDEX": "1"}


def start(checkout, *arguments, status=0, **variables):
    result = subprocess.run(
        [checkout / "start.sh", *arguments],
        cwd=checkout.parent,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture
def fresh(tmp_path):
    return copy_checkout(tmp_path / "my art é 画")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    checkout = copy_checkout(tmp_path_factory.mktemp("start") / "my art é 画 #1 [50%]")
    assert "Setting up" in start(checkout, "setup", "--help").stderr
    return checkout


def test_second_start_installs_nothing(installed):
    result = start(installed, "setup", "--dry-run", "--json", "--backend", "cpu", **OFFLINE)
    assert "Setting up" not in result.stderr
    assert json.loads(result.stdout)["backend"] == "cpu"


def test_the_locked_versions_are_installed(installed):
    packages = site_packages(installed / ".venv")
    assert any(packages.glob("numpy-*"))
    assert lock.unmet_pins(packages) == []


def test_exit_status_and_arguments_come_through(installed):
    assert "no such card" in start(installed, "setup", "--backend", "no such card", status=2).stderr


def test_starts_in_a_locale_that_cannot_spell_its_path(installed):
    result = start(installed, "setup", "--help", LC_ALL="C", PYTHONCOERCECLOCALE="0")
    assert "--dry-run" in result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="Desktop entries are Linux's")
def test_desktop_entry_goes_through_the_script(installed, tmp_path):
    start(installed, "setup", "--desktop-entry", XDG_DATA_HOME=str(tmp_path))
    script = str(installed / "start.sh").replace("%", "%%")
    assert f'/bin/sh "{script}"\n' in (tmp_path / "applications/impasto.desktop").read_text("utf-8")


@pytest.mark.parametrize("changed", [ROOT / "pyproject.toml", lock.LIBRARIES], ids=lambda f: f.name)
def test_failed_update_leaves_the_old_packages_working(installed, changed):
    project = installed / changed.relative_to(ROOT)
    before = project.read_bytes()
    project.write_bytes(before + b"# changed\n")
    try:
        result = start(installed, "setup", "--help", **OFFLINE)
    finally:
        project.write_bytes(before)
    assert "update failed" in result.stderr
    assert "--dry-run" in result.stdout


def test_moved_checkout_runs_its_own_code(installed, tmp_path):
    moved = shutil.copytree(installed, tmp_path / "moved", symlinks=True)
    (moved / "app/impasto/__main__.py").write_text("print('moved')")
    assert start(moved, "setup").stdout == "moved\n"


def test_failed_first_install_says_why_and_fails(fresh):
    result = start(fresh, "setup", "--json", status=1, **OFFLINE)
    assert "Check the connection" in json.loads(result.stdout)["error"]["remedy"]


@pytest.fixture
def no_python(tmp_path):
    """A PATH with the usual tools, on which python3 is too old."""
    folder = tmp_path / "bin"
    folder.mkdir()
    tools = ("sh", "dirname", "uname", "sed", "mkdir", "mv", "rm", "tar", "gzip", "curl")
    for tool in (*tools, "sha256sum" if sys.platform == "linux" else "shasum"):
        (folder / tool).symlink_to(shutil.which(tool))
    (folder / "python3").write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.8.10\n')
    (folder / "python3").chmod(0o755)
    return {"PATH": str(folder), "UV_INSTALLER_GITHUB_BASE_URL": (tmp_path / "site").as_uri()}


def test_old_python_and_no_download_names_both_versions(fresh, no_python):
    message = start(fresh, "setup", status=1, **no_python).stderr
    assert "3.8.10" in message
    assert "3.11 or later" in message
    assert "Could not download" in message


@pytest.mark.skipif(sys.platform != "linux", reason="the archive has Linux's name")
def test_without_python_uv_is_fetched_checked_and_finds_one(installed, no_python, tmp_path):
    name = f"uv-{os.uname().machine}-unknown-linux-gnu"
    script = (installed / "installers/fetch-python.sh").read_text()
    releases = (
        tmp_path / "site/astral-sh/uv/releases/download" / re.findall("version=(.+)", script)[0]
    )
    releases.mkdir(parents=True)
    with tarfile.open(releases / f"{name}.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(installed / ".venv/bin/uv", f"{name}/uv")
    command = ["/bin/sh", installed / "installers/fetch-python.sh", tmp_path / "tools é"]
    elsewhere = {"UV_PYTHON_SEARCH_PATH": str(interpreters.base_python().parent)}
    variables = no_python | elsewhere | {"UV_PYTHON_DOWNLOADS": "never", "HOME": str(tmp_path)}
    refused = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (refused.returncode, list((tmp_path / "tools é").iterdir())) == (1, [])
    assert "does not have the SHA-256" in refused.stderr
    ours = hashlib.sha256((releases / f"{name}.tar.gz").read_bytes()).hexdigest()
    command[1] = tmp_path / "pinned-to-ours.sh"
    command[1].write_text(re.sub("[0-9a-f]{64}", ours, script))
    python = subprocess.check_output(command, env=variables, text=True).strip()
    assert interpreters.succeeds(python, "import tomllib")
    assert [file.name for file in (tmp_path / "tools é").iterdir()] == ["uv"]


def test_sets_up_the_cpu_with_the_real_torch_and_its_self_test(installed, tmp_path):
    home = {"IMPASTO_HOME": str(tmp_path / "my hôme 画")}
    result = json.loads(start(installed, "setup", "--backend", "cpu", "--json", **home).stdout)
    code = "import impasto.engine, torch; print(torch.version.cuda, ascii(impasto.__file__))"
    said = subprocess.check_output([result["python"], "-I", "-c", code], text=True)
    assert said == f"None {str(installed / 'app/impasto/__init__.py')!a}\n"
    shutil.rmtree(home["IMPASTO_HOME"])
