"""What cannot work on a machine is said before anything is fetched, and ends the set-up."""

import json
import os
import sys

import pytest

from impasto.cli.setup import ensure_engine
from impasto.machine import guided_setup
from impasto_backends.prerequisites import RUNTIME_PAGE, WindowsProblem
from impasto_installers.engines import choose_engine
from impasto_installers.machine import Machine
from impasto_system.errors import Refused
from impasto_system.progress import SILENT
from tests.support.machines import FakeHost
from tests.support.package_site import site  # noqa: F401
from tests.support.setup_command import (
    on,  # noqa: F401
    run,
)
from tests.support.setup_machines import set_up

pytestmark = pytest.mark.heavy


def geforce(runtime=(14, 44)):
    host = FakeHost("windows").with_nvidia("RTX 4090", "8.9", "590.1", 24564)
    return host.with_cpp_runtime(runtime)


@pytest.mark.parametrize(("runtime", "cause"), [(None, "not installed"), ((14, 36), "14.36")])
def test_the_cpp_runtime_is_asked_for_first(on, site, runtime, cause):
    machine = on(Machine.detect(geforce(runtime)))
    result = run("--yes")
    assert cause in result.exception.cause
    assert RUNTIME_PAGE in result.exception.remedy
    assert "another choice" not in result.stderr
    with pytest.raises(Refused, match=cause):
        ensure_engine(None, None)
    setup, _ = guided_setup.survey(machine, None)
    for proposal in setup.proposals:
        with pytest.raises(Refused, match=cause):
            setup.install(proposal, SILENT, print, consent=True, afresh=False)
    assert site.requests == []


def test_what_is_installed_is_left_to_its_test(on):
    set_up(Machine.detect(geforce()))
    on(Machine.detect(geforce(runtime=None)))
    assert run("--yes").exit_code == 0


def test_smart_app_control_is_named_first_and_enter_does_not_download(on, site):
    machine = on(Machine.detect(geforce().with_smart_app_control()), terminal=True)
    said = run(answers="\n\n\n").stderr
    assert said.index("Smart App Control is on") < said.index("Set up NVIDIA CUDA?")
    assert site.requests == []
    assert "Smart App Control" in machine.advice()[0].cause
    assert "Smart App Control" in json.loads(run("--dry-run", "--json").stdout)["notes"][-1]
    assert run(answers="y\n").exit_code == 0


@pytest.mark.parametrize("state", [0, 2])
def test_smart_app_control_that_blocks_nothing_is_not_mentioned(state):
    assert Machine.detect(geforce().with_smart_app_control(state)).advice() == []


def test_no_other_build_is_fetched_once_windows_has_blocked_one(on, site, monkeypatch):
    def blocked(*_):
        raise WindowsProblem("Windows blocked a library.", "Turn it off.")

    on(Machine.detect(geforce()))
    monkeypatch.setattr(guided_setup, "self_test", blocked)
    assert isinstance(run("--yes").exception, WindowsProblem)
    assert {"cu130", "cu126"} & {path.split("/")[1] for path in site.requests} == {"cu130"}


# What torch prints and raises, on a German Windows.
_LINK = f"""
print("Microsoft Visual C++ Redistributable is not installed, this may lead to the DLL load "
      "failure.\\nIt can be downloaded at {RUNTIME_PAGE}")
"""
_FAILURE = """raise OSError('[WinError {}] Fehlgeschlagen. Error loading "c10.dll" or one of...')"""


@pytest.mark.parametrize(
    ("torch", "said"),
    [
        (_LINK + _FAILURE.format(126), f"not installed.*{RUNTIME_PAGE}"),
        (_FAILURE.format(4551), "turn Smart App Control off"),
    ],
    ids=["126", "4551"],
)
def test_a_torch_that_windows_cannot_load_is_explained(tmp_path, monkeypatch, torch, said):
    (tmp_path / "torch.py").write_text(torch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(WindowsProblem, match=said):
        guided_setup.self_test(sys.executable, "cpu", None, SILENT)


def radeon(device_id):
    return FakeHost("windows").with_adapter("Radeon", device_id, 8).with_hip_sdk("5.7")


NO_ROUTE = {
    "Vega 56, Linux": FakeHost().with_amdgpu(0x687F, 90000, 8),
    "Radeon VII, Linux": FakeHost().with_amdgpu(0x66AF, 90006, 16),
    "R9 380, Linux": FakeHost().with_amdgpu(0x6939, 80002, 4),
    "RX 580": radeon(0x67DF),
    "RX 580 2048SP": radeon(0x6FDF),
    "RX 560": radeon(0x67EF),
    "R9 290, which the table lacks": radeon(0x67B1),
}


@pytest.mark.parametrize("host", NO_ROUTE.values(), ids=NO_ROUTE)
def test_a_card_with_no_route_is_told_so(on, site, host):
    machine = on(Machine.detect(host))
    assert "cannot train on this system" in run("--yes").exception.cause
    assert "--backend cpu" in run("--yes", "--backend", "rocm").exception.remedy
    assert "cannot train on this system" in machine.advice()[0].cause
    assert site.requests == []


def test_zluda_can_still_be_tried_on_an_rx_580_and_is_kept_if_it_passes(on):
    host = radeon(0x67DF)
    on(Machine.detect(host))
    result = run("--backend", "zluda", "--yes")
    assert result.exit_code == 0
    assert "probably fail" in result.stderr
    zluda = host.data_folder() / "zluda"
    host.with_files(zluda, {file.relative_to(zluda): "" for file in zluda.rglob("*.dll")})
    assert choose_engine(None, None).backend == "zluda"
