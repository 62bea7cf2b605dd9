"""`setup --download`: a folder filled for another system."""

import hashlib
import json
import shutil
import tarfile

import pytest

from impasto_backends.host import Host
from impasto_installers.installation import engine_uv
from impasto_installers.mirrors import read_mirrors
from impasto_installers.wheelhouse import WheelhouseSpec, fill
from impasto_system.errors import ImpastoError
from impasto_system.progress import Noted
from tests.support.fake_wheels import LOCKED, write_torch, write_wheel

pytestmark = pytest.mark.heavy


@pytest.fixture
def filled(site, tmp_path):
    def names(system, backend, **preferences):
        spec = WheelhouseSpec.of(Host(preferences), system, backend)
        fill(tmp_path / "stick", spec, engine_uv(print, Noted(), read_mirrors()))
        return {file.name.removesuffix("-py3-none-any.whl") for file in tmp_path.glob("stick/*")}

    return names


def publish(folder, name, version):
    """With its hash, as real indexes have it."""
    write_wheel(folder, name, version)
    [wheel] = folder.glob("*.whl")
    link = f"{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    (folder / "index.html").write_text(f'<a href="{link}">{wheel.name}</a>')
    return wheel


def test_folder_has_what_that_system_and_card_need_and_one_torch(filled, site):
    needs = ["Provides-Extra: device-gfx1100", "Requires-Dist: gfx1100; extra == 'device-gfx1100'"]
    for system in ("win32", "linux"):
        write_wheel(site.folder / f"pypi/for-{system}", f"for-{system}", "1")
        needs.append(f"Requires-Dist: for-{system}; sys_platform == '{system}'")
    write_wheel(site.folder / "rocm/gfx1100", "gfx1100", "1")
    write_torch(site.folder / "rocm/torch", "2.50.0+rocm10.1.0", metadata=needs)
    write_torch(site.folder / "pypi/torch", "3.0.0")
    names = filled("windows", "rocm", arch="gfx1100")
    assert {"for_win32-1", "gfx1100-1", f"diffusers-{LOCKED['diffusers']}"} <= names
    assert [name for name in names if name.startswith(("torch", "for_linux"))] == [
        "torch-2.50.0+rocm10.1.0"
    ]


def test_hashes_are_checked_and_a_second_try_fetches_only_what_is_wrong(filled, site, tmp_path):
    shutil.rmtree(site.folder / "pypi/diffusers")
    wheel = publish(site.folder / "pypi/diffusers", "diffusers", LOCKED["diffusers"])
    assert "zluda.zip" in filled("windows", "zluda")
    (tmp_path / "stick" / wheel.name).write_text("damaged")
    site.requests.clear()
    filled("windows", "zluda")
    assert (tmp_path / "stick" / wheel.name).read_bytes() == wheel.read_bytes()
    assert "/zluda.zip" not in site.requests
    (tmp_path / "stick" / wheel.name).unlink()
    write_wheel(wheel.parent, "diffusers", LOCKED["diffusers"], files={"other.py": ""})
    with pytest.raises(ImpastoError, match=r"(?i)SHA-256|hash mismatch"):
        filled("windows", "zluda")
    assert not (tmp_path / "stick" / wheel.name).exists()


def test_that_systems_python_is_kept_as_an_archive(filled, site, tmp_path, monkeypatch):
    archive = site.folder / "cpython-3.12.1-x86_64-pc-windows-msvc-install_only.tar.gz"
    with tarfile.open(archive, "w:gz") as packed:
        for name in ("python.exe", "Lib/os.py"):
            packed.addfile(tarfile.TarInfo(f"python/{name}"))
    build = {"name": "cpython", "os": "windows", "libc": "none", "major": 3, "minor": 12}
    build |= {"patch": 1, "arch": {"family": "x86_64"}, "url": f"{site.url}/{archive.name}"}
    build["sha256"] = hashlib.sha256(archive.read_bytes()).hexdigest()
    (tmp_path / "list.json").write_text(json.dumps({"cpython-3.12.1-windows-x86_64-none": build}))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS_JSON_URL", str(tmp_path / "list.json"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "manual")
    [name] = [name for name in filled("windows", "cpu") if name.endswith(archive.name)]
    assert (tmp_path / "stick" / name).read_bytes() == archive.read_bytes()
