"""`setup --wheels`. The site is there only to show that nothing is asked of it."""

import io
import json
import shutil
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from impasto_installers import interpreters
from impasto_installers.engines import choose_engine
from impasto_installers.installation import propose
from impasto_system.errors import ImpastoError, Refused
from tests.support.fake_wheels import write_torch
from tests.support.setup_machines import (
    GTX_1080,
    RTX_4090,
    amd_on_windows,
    ask,
    machine,
    set_up,
    torch_of,
)

pytestmark = pytest.mark.heavy

NVIDIA = machine(RTX_4090)
PYTHON = interpreters.base_python()
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="The stand-in Python is Linux's")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A Python that the folder brings ends up here, so its path is an awkward one too."""
    folder = tmp_path / "my hôme 画"
    folder.mkdir()
    monkeypatch.setenv("IMPASTO_HOME", str(folder))
    return folder


@pytest.fixture
def stick(site, tmp_path):
    folder = tmp_path / "USB stick, #1 é"
    folder.mkdir()
    for wheel in [*site.folder.glob("pypi/*/*.whl"), *site.folder.glob("cu130/*/*.whl")]:
        shutil.copy(wheel, folder)
    yield folder
    assert site.requests == []


@pytest.fixture
def no_python(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_SEARCH_PATH", str(tmp_path))


def write_python(folder):
    """This interpreter as a distribution of its own, with as little of its library as uv needs."""
    library = Path(sysconfig.get_path("stdlib"))
    large = ("site-packages", "test", "__pycache__", "config-*", "idlelib", "ensurepip", "lib2to3")
    shutil.copytree(library, folder / "lib" / library.name, ignore=shutil.ignore_patterns(*large))
    (folder / "bin").mkdir()
    # Without its permissions, as on a USB stick.
    shutil.copyfile(PYTHON, folder / "bin/python3")


def test_installs_from_the_folder_alone(stick, tmp_path, monkeypatch):
    write_torch(tmp_path / "elsewhere", "2.50.0+cu126")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "elsewhere"))
    assert propose(NVIDIA, wheels=stick)[0].download_mib == 0
    assert torch_of(set_up(NVIDIA, wheels=stick)) == "2.50.0+cu130"
    with pytest.raises(Refused, match=r"only torch-2.50.0\+cu130.*cuda --torch 2.50.0\+cu126"):
        set_up(machine(GTX_1080), wheels=stick)


def test_build_that_the_folder_has_is_offered_first_but_never_the_cpu(stick):
    next(stick.glob("torch-*")).unlink()
    write_torch(stick, "2.50.0+cpu")
    assert propose(NVIDIA, wheels=stick)[0].plan.backend == "cuda"
    write_torch(stick, "2.50.0+cu126")
    assert propose(NVIDIA, wheels=stick)[0].plan.torch_version == "2.50.0+cu126"


def test_wrong_or_incomplete_folder_is_not_blamed_on_the_connection(stick, tmp_path):
    with pytest.raises(Refused, match="is not a folder"):
        propose(NVIDIA, wheels=tmp_path / "gone")
    with pytest.raises(Refused, match="holds no wheels"):
        propose(NVIDIA, wheels=tmp_path)
    next(stick.glob("diffusers-*")).unlink()
    with pytest.raises(ImpastoError, match=r"(?s)diffusers.*The folder is incomplete"):
        set_up(NVIDIA, wheels=stick)


def test_zluda_comes_from_the_folder_too(stick, site, tmp_path):
    amd = amd_on_windows(tmp_path)
    write_torch(stick, "2.7.1+cu118")
    with pytest.raises(Refused, match=r"lacks zluda\.zip"):
        set_up(amd, "zluda", wheels=stick)
    shutil.copy(site.folder / "zluda.zip", stick)
    assert set_up(amd, "zluda", wheels=stick) == choose_engine("zluda", None, amd)


def test_bundle_uses_an_installed_python(stick, bundle):
    assert torch_of(set_up(NVIDIA, wheels=stick)) == "2.50.0+cu130"


@pytest.mark.usefixtures("no_python")
def test_missing_or_broken_python_is_explained(stick):
    with pytest.raises(Refused, match=r"need a 64-bit Python 3\.11.*holds none.*python\.org"):
        set_up(NVIDIA, wheels=stick)
    (stick / "python").mkdir()
    with pytest.raises(Refused, match="python is not one that runs"):
        set_up(NVIDIA, wheels=stick)


@linux_only
@pytest.mark.slow
@pytest.mark.usefixtures("no_python")
@pytest.mark.parametrize("packed", [False, True])
def test_folders_python_goes_on_working_without_the_folder(stick, home, packed):
    write_python(stick / "python")
    if packed:
        name = "cpython-3.12.0+20260101-x86_64-unknown-linux-gnu-install_only.tar.gz"
        with tarfile.open(stick / name, "w:gz", compresslevel=0) as archive:
            archive.add(stick / "python", "python")
        shutil.rmtree(stick / "python")
    engine = set_up(NVIDIA, wheels=stick)
    shutil.rmtree(stick)
    assert choose_engine(None, None, NVIDIA) == engine
    assert Path(
        json.loads(ask(engine, "import json, os, torch; print(json.dumps(os.__file__))"))
    ).is_relative_to(home)


@pytest.mark.usefixtures("no_python")
@pytest.mark.parametrize(
    ("name", "link"), [("../../escaped", ""), ("python/escaped", "../../..")], ids=["name", "link"]
)
def test_python_archive_cannot_write_outside_its_folder(stick, home, name, link):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = (tarfile.SYMTYPE if link else tarfile.REGTYPE), link
    with tarfile.open(stick / "cpython-3.12.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    with pytest.raises(ImpastoError, match=r"cannot be unpacked.*outside"):
        set_up(NVIDIA, wheels=stick)
    assert list(home.rglob("escaped")) == []
