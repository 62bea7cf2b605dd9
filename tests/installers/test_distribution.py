"""The sdist, the wheel made from it, and a git URL. The dependencies are borrowed, for speed."""

import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from impasto_installers.mirrors import read_mirrors
from impasto_installers.uv import find_uv, python_in, site_packages
from tests.support.checkout import copy_checkout

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("package")]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder, pattern):
    found = (file for file in folder.glob(pattern) if file.is_file())
    return [file.relative_to(folder).parts for file in found if file.suffix != ".pyc"]


def install(requirement, environment):
    """By pip, as the manual has it, with this environment's packages but not its Impasto."""
    run(find_uv(), "venv", "--python", sys.executable, environment, cwd=environment.parent)
    pip = [sys.executable, "-m", "pip", "--python", python_in(environment)]
    run(*pip, "install", "--no-deps", "--no-compile", requirement, cwd=environment)
    (site_packages(environment) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python_in(environment).parent


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """One that has been worked in."""
    folder = copy_checkout(tmp_path_factory.mktemp("package") / "checkout")
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *command, cwd=folder)
    for junk in ("my photos/cat.jpg", "runs/cat/cat.safetensors", "app/__pycache__/a.pyc"):
        (folder / junk).parent.mkdir(parents=True, exist_ok=True)
        (folder / junk).touch()
    return folder


@pytest.fixture(scope="module")
def built(checkout):
    """uv builds the wheel from the sdist."""
    variables = os.environ | read_mirrors().variables
    command = [find_uv(), "build", "--python", sys.executable, "--out-dir", "../dist"]
    subprocess.run(command, cwd=checkout, env=variables, check=True)
    return {file.suffix: file for file in checkout.parent.glob("dist/impasto-*")}


def sources(checkout):
    manual = [("README.md",), *files_in(checkout, "docs/**/*")]
    code = {"/".join(parts[1:]) for parts in files_in(checkout, "*/impasto*/**/*")}
    return code | {"/".join(("impasto_manual", *parts)) for parts in manual}


def test_wheel_has_every_source_and_resource_and_the_sdist_no_junk(checkout, built):
    with zipfile.ZipFile(built[".whl"]) as wheel, tarfile.open(built[".gz"]) as sdist:
        in_wheel, in_sdist = wheel.namelist(), sdist.getnames()
    assert {name for name in in_wheel if ".dist-info/" not in name} == sources(checkout)
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in in_wheel)
    assert any(name.endswith("/start.sh") for name in in_sdist)
    assert [name for name in in_sdist if Path(name).stem in ("cat", "a")] == []


def test_git_url_installs_the_same_files(checkout, tmp_path):
    programs = install(f"git+{checkout.as_uri()}", tmp_path / "env")
    installed = files_in(site_packages(tmp_path / "env"), "impasto*/**/*")
    names = {"/".join(parts) for parts in installed if not parts[0].endswith(".dist-info")}
    assert names == sources(checkout)
    assert run(programs / "impasto", "--version", cwd=tmp_path).startswith("Impasto ")
    assert any(programs.glob("impasto-window*"))
    help_ = "from impasto.gui.manual import *; write_manual(Path('manual'))"
    run(programs / "python", "-I", "-c", help_, cwd=tmp_path)
    assert (tmp_path / "manual/docs/first-lora.html").is_file()


def test_demo_runs_from_the_installed_wheel(built, tmp_path, tiny_model):
    programs = install(built[".whl"], tmp_path / "env")
    where = "import impasto; print(impasto.__file__)"
    assert str(tmp_path) in run(programs / "python", "-c", where, cwd=tmp_path)
    short = [f"model.source={tiny_model('ddpm')}", "train.steps=2", "sample.steps=1"]
    options = [f"--set={each}" for each in (*short, "device.backend=cpu")]
    result = json.loads(run(programs / "impasto", "demo", "--json", *options, cwd=tmp_path))
    assert Path(result["before_after"]).is_file()
    assert (tmp_path / "runs/demo/demo.safetensors").is_file()
