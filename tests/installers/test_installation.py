import errno
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import filelock
import pytest

import impasto
from impasto_backends.prerequisites import WindowsProblem
from impasto_installers import environments, lock
from impasto_installers.engines import choose_engine
from impasto_installers.environments import log_file
from impasto_installers.installation import Installer, propose
from impasto_system.errors import ImpastoError, Refused
from impasto_system.home import cache_folder
from tests.support.checkout import ROOT
from tests.support.fake_wheels import LOCKED, write_torch, write_wheel
from tests.support.setup_machines import (
    GTX_1080,
    RTX_4090,
    RX_6800,
    RX_7900,
    ask,
    fails,
    machine,
    passes,
    set_up,
    torch_of,
)

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("site")]
NVIDIA = machine(RTX_4090)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="PyPI has CUDA builds for Linux")


class Listener:
    def __init__(self, cancel_at=None):
        self.cancel_at, self.notices = cancel_at, []

    def progress(self, stage, done=0, total=None):
        if stage == self.cancel_at:
            raise KeyboardInterrupt

    def notice(self, message):
        self.notices.append(message)


def folders():
    return sorted(path for path in environments.environments_folder().iterdir() if path.is_dir())


@pytest.fixture
def vendors_out_of_reach(site, home):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        table = home / "hardware.toml"
        closed = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        table.write_text(table.read_text().replace(site.url, closed))
        yield


def test_backends_lie_side_by_side_and_run_this_very_code():
    cuda, cpu = set_up(NVIDIA), set_up(NVIDIA, "cpu")
    assert (torch_of(cuda), torch_of(cpu)) == ("2.50.0+cu130", "2.50.0+cpu")
    assert choose_engine(None, None, NVIDIA) == cuda
    assert ask(cuda, "import impasto; print(impasto.__version__)") == impasto.__version__
    assert "torch==2.50.0+cu130" in log_file().read_text("utf-8")


def test_each_environment_gets_one_onnxruntime_that_fits_its_torch(site):
    def builds(engine):
        names = "(f'{d.name} {d.version}' for d in m.distributions() if 'onnxruntime' in d.name)"
        return ask(engine, f"import importlib.metadata as m; print(*{names})")

    (_, for_cuda_12), (_, for_cuda_13) = lock.read_pins(lock.ONNXRUNTIME)
    for version in (for_cuda_12, "1.26.99", for_cuda_13, "9999"):
        write_wheel(site.folder / "pypi/onnxruntime-gpu", "onnxruntime-gpu", version)
    cuda = set_up(NVIDIA)
    assert builds(cuda) == f"onnxruntime-gpu {for_cuda_13}"
    assert choose_engine(None, None, NVIDIA) == cuda
    assert builds(set_up(machine(GTX_1080))) == f"onnxruntime-gpu {for_cuda_12}"
    assert builds(set_up(machine(RX_7900))) == f"onnxruntime {LOCKED['onnxruntime']}"
    shutil.rmtree(site.folder / "pypi/onnxruntime-gpu")
    shutil.rmtree(environments.environments_folder())
    shutil.rmtree(cache_folder())
    assert builds(set_up(NVIDIA)) == f"onnxruntime {LOCKED['onnxruntime']}"


def test_vendor_index_goes_before_a_mirror_that_has_a_newer_torch(site, monkeypatch):
    write_torch(site.folder / "extra/torch", "3.0.0", "3.0.0+cpu")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{site.url}/extra")
    assert torch_of(set_up(NVIDIA)) == "2.50.0+cu130"


def test_package_that_wants_another_torch_cannot_swap_it(site):
    write_torch(site.folder / "pypi/torch", "3.0.0", "3.0.0+cpu")
    shutil.rmtree(site.folder / "pypi/diffusers")
    needs = ["Requires-Dist: torch>=3"]
    write_wheel(site.folder / "pypi/diffusers", "diffusers", LOCKED["diffusers"], metadata=needs)
    with pytest.raises(ImpastoError, match="Installing the other packages failed"):
        set_up(NVIDIA)
    assert folders() == []


def test_torch_of_the_wrong_build_is_not_accepted(site):
    write_torch(site.folder / "cu130/torch", "2.50.0+cu130", "2.50.0+cpu")
    with pytest.raises(ImpastoError, match=r"2.50.0\+cu130 was asked for, but 2.50.0\+cpu"):
        set_up(NVIDIA)


def test_every_amd_card_gets_its_kernels(site):
    metadata = []
    for arch in ("gfx1100", "gfx1030", "gfx1201"):
        write_wheel(site.folder / f"rocm/{arch}", arch, "1", files={f"{arch}.py": ""})
        extra = f"device-{arch}"
        metadata += [f"Provides-Extra: {extra}", f"Requires-Dist: {arch}; extra == '{extra}'"]
    write_torch(site.folder / "rocm/torch", "2.50.0+rocm10.1.0", metadata=metadata)
    two_cards = machine(RX_7900, RX_6800)
    engine = set_up(two_cards)
    installed = environments.current_environment("rocm").site_packages.glob("gfx*.py")
    assert {file.stem for file in installed} == {"gfx1100", "gfx1030"}
    assert choose_engine(None, 1, two_cards).python == engine.python


def test_build_for_an_old_card_also_serves_the_new_one():
    both = machine(RTX_4090, GTX_1080)
    engine = set_up(both, gpu=1)
    assert torch_of(engine) == "2.50.0+cu126"
    assert choose_engine(None, 0, both).python == engine.python


def test_cpu_wheel_in_the_users_folder_needs_no_vendor(site, tmp_path, monkeypatch):
    for version in ("2.6.0+cpu", "2.13.0+cpu", "2.50.0+cu130"):
        write_torch(tmp_path / "my wheels", version)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "my wheels"))
    assert torch_of(set_up(machine())) == "2.13.0+cpu"
    assert all(path.startswith("/pypi/") for path in site.requests)


def test_installs_with_no_network_from_a_folder(site, tmp_path, monkeypatch):
    (tmp_path / "wheels").mkdir()
    for wheel in [*site.folder.glob("pypi/*/*.whl"), *site.folder.glob("cu130/*/*.whl")]:
        shutil.copy(wheel, tmp_path / "wheels")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert torch_of(set_up(NVIDIA)) == "2.50.0+cu130"
    assert site.requests == []


@pytest.mark.usefixtures("vendors_out_of_reach")
def test_mirrors_cpu_build_goes_before_its_cuda_build(site):
    write_torch(site.folder / "pypi/torch", "2.50.0", "2.50.0+cu130")
    write_torch(site.folder / "pypi/torch", "2.50.0+cpu")
    assert torch_of(set_up(machine())) == "2.50.0+cpu"


@linux_only
@pytest.mark.usefixtures("vendors_out_of_reach")
def test_pypis_build_is_the_last_resort(site):
    write_torch(site.folder / "pypi/torch", "2.50.0", "2.50.0+cu130")
    listener = Listener()
    Installer(machine(), passes, listener).install(propose(machine())[0])
    assert "3 GB" in listener.notices[0]
    assert torch_of(set_up(NVIDIA)) == "2.50.0+cu130"
    with pytest.raises(ImpastoError, match=r"(?s)/cu126/torch.*Check the connection"):
        set_up(machine(GTX_1080))


def test_pips_proxy_is_used(site, monkeypatch):
    monkeypatch.delenv("NO_PROXY")
    for name in ("no_proxy", "http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_PROXY", site.url)
    with pytest.raises(ImpastoError):
        set_up(NVIDIA)
    # Only a proxy is asked for whole addresses.
    assert f"{site.url}/cu130/torch/" in site.requests


@pytest.mark.parametrize(
    "stage", ["Preparing Python", "Installing PyTorch", "Installing the other packages"]
)
def test_cancelled_repair_leaves_the_working_environment_alone(stage):
    engine = set_up(NVIDIA)
    before = folders()
    with pytest.raises(KeyboardInterrupt):
        Installer(NVIDIA, passes, Listener(stage)).install(propose(NVIDIA)[0], afresh=True)
    assert folders() == before
    assert torch_of(choose_engine(None, None, NVIDIA)) == torch_of(engine)


def test_failed_self_test_leaves_the_working_environment_alone():
    engine = set_up(NVIDIA)
    with pytest.raises(ImpastoError, match="numbers are wrong"):
        set_up(NVIDIA, self_test=fails)
    assert choose_engine(None, None, NVIDIA) == engine
    assert len(folders()) == 1


def test_what_windows_blocks_is_not_downloaded_again():
    def blocked(*_):
        tested.append(folders())
        raise WindowsProblem("Windows blocked a library.", "Turn it off.")

    set_up(NVIDIA)
    tested, before = [], folders()
    with pytest.raises(WindowsProblem):
        Installer(NVIDIA, blocked, Listener()).install(propose(NVIDIA)[0])
    assert tested == [before]


def test_killed_repair_leaves_it_working_and_the_next_one_tidies_up():
    engine = set_up(NVIDIA)
    dies = (
        "import os; from tests.support.setup_machines import *;"
        "set_up(machine(RTX_4090), afresh=True, self_test=lambda *_: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", dies], cwd=ROOT).returncode == 9
    assert len(folders()) == 2
    assert torch_of(choose_engine(None, None, NVIDIA)) == torch_of(engine)
    assert set_up(NVIDIA) == engine
    assert len(folders()) == 1


def test_running_engine_keeps_its_environment_through_a_repair():
    old = set_up(NVIDIA)
    with subprocess.Popen([old.python, "-c", "input()"], stdin=subprocess.PIPE) as running:
        new = set_up(NVIDIA, afresh=True)
        assert new.python != old.python
        assert torch_of(old) == torch_of(new)
        running.communicate(b"\n")


def test_damaged_environment_is_built_again():
    def imports_torch(python, *_):
        if subprocess.run([python, "-I", "-c", "import torch"], capture_output=True).returncode:
            fails()

    old = set_up(NVIDIA)
    file = environments.current_environment("cuda").site_packages / "torch/__init__.py"
    file.unlink()
    file.write_text("damaged")
    assert set_up(NVIDIA, self_test=imports_torch).python != old.python


def test_second_set_up_waits_for_the_first():
    set_up(NVIDIA)
    waiting = Installer(NVIDIA, passes, Listener("Waiting for another set-up to finish"))
    with (
        filelock.FileLock(environments.environments_folder() / "lock"),
        pytest.raises(KeyboardInterrupt),
    ):
        waiting.install(propose(NVIDIA)[0])


def test_full_disk_is_refused_before_any_download(site):
    with pytest.raises(Refused, match="IMPASTO_HOME"):
        Installer(NVIDIA, passes).install(replace(propose(NVIDIA)[0], free_mib=100))
    assert site.requests == []


def test_home_that_cannot_be_written_is_a_clear_error(home):
    (home / "environments").touch()
    with pytest.raises(ImpastoError, match="Could not write") as caught:
        set_up(NVIDIA)
    assert caught.value.__cause__.errno == errno.EEXIST
