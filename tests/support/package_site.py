"""A local site that stands in for PyPI and the vendors, and a made-up bundle."""

import os
import shutil
import sys

import pytest

from impasto_installers import engines, interpreters
from impasto_installers.project import running_project
from impasto_installers.uv import find_uv
from tests.support.fake_wheels import (
    serving,
    write_impasto,
    write_torch,
    write_wheel,
    write_wheel_for,
)
from tests.support.setup_machines import write_zluda

BUILDS = {
    "cpu": "2.50.0+cpu",
    "cu126": "2.50.0+cu126",
    "cu130": "2.50.0+cu130",
    "rocm": "2.50.0+rocm10.1.0",
    "rocm-pytorch": "2.50.0+rocm7.2",
    "zluda": "2.7.1+cu118",
}


@pytest.fixture
def site(tmp_path, home, monkeypatch):
    """Stands in for PyPI (at /pypi) and for every vendor. This interpreter counts as torch-free."""
    folder = tmp_path / "site"
    for wanted in running_project().requirements("train"):
        if wanted.name != "torch":
            write_wheel_for(folder / "pypi" / wanted.name.replace("_", "-"), wanted)
    write_wheel(folder / "pypi/setuptools", "setuptools", "9999")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(engines, "_trains_here", lambda _: False)
    write_zluda(folder / "zluda.zip")
    with serving(folder) as server:
        table = [f'[zluda.builds.{major}]\nurl = "{server.url}/zluda.zip"' for major in (5, 6)]
        for name, version in BUILDS.items():
            write_torch(folder / name / "torch", version)
            pin = version.removesuffix("+cpu")
            table.insert(0, f'[wheels.{name}]\ntorch = "{pin}"\nindex = "{server.url}/{name}"')
        (home / "hardware.toml").write_text("\n".join(table) + "\n")
        for name, value in {
            "NO_PROXY": "127.0.0.1",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{server.url}/pypi",
            "UV_HTTP_RETRIES": "0",
            "UV_NO_CONFIG": "1",
            "UV_PYTHON_DOWNLOADS": "never",
        }.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def bundle(site, tmp_path, home, monkeypatch):
    """Makes this process a PyInstaller bundle. uv can fetch no Python, but finds this one."""
    folder = tmp_path / "Impasto é" / "_internal"
    write_impasto(folder, release=1)
    try:
        (folder / find_uv().name).hardlink_to(find_uv())
    except OSError:
        shutil.copy(find_uv(), folder)
    table = home / "hardware.toml"
    table.write_text('python = "{}.{}"\n'.format(*sys.version_info) + table.read_text())
    monkeypatch.setenv("UV_PYTHON_SEARCH_PATH", str(interpreters.base_python().parent))
    monkeypatch.delattr(interpreters, "base_python")  # It would name a file that a bundle lacks.
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "_MEIPASS", str(folder), raising=False)
    return folder
