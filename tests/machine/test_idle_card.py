"""A card that cannot train never hands its run to a slower device unasked."""

import pytest

from impasto.cli.setup import ensure_engine
from impasto.cli.terminal import reporting
from impasto.runs.demo import demo_settings
from impasto_installers import engines
from impasto_installers.engines import CardUnusable, choose_engine
from impasto_installers.machine import Machine
from impasto_system.errors import Refused
from tests.support.machines import FakeHost
from tests.support.setup_command import run

pytestmark = pytest.mark.heavy


def driverless():
    return FakeHost().with_pci(0x10DE, 0x2684)


def hung():
    host = FakeHost()
    host.unresponsive.add("nvidia-smi")
    return host


@pytest.fixture(autouse=True)
def every_backend_is_ready(monkeypatch):
    monkeypatch.setattr(engines, "_trains_here", lambda _: True)


@pytest.fixture
def on(monkeypatch):
    def use(host):
        machine = Machine.detect(host)
        monkeypatch.setattr(Machine, "detect", lambda *_: machine)

    return use


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        (driverless(), "driver does not answer"),
        (driverless().with_amdgpu(0x15BF, 110003, 16), "driver does not answer"),
        (FakeHost("windows").with_adapter("RTX", 0x2684, 24, 0x10DE), "driver does not answer"),
        (FakeHost().with_nvidia("3080", "8.6", "470.57", 10240), "needs driver"),
        (FakeHost().with_amdgpu(0x67DF, 80003, 8), "cannot train"),
        (hung(), "nvidia-smi did not answer"),
    ],
)
def test_run_is_refused_until_the_cpu_is_chosen(host, cause):
    machine = Machine.detect(host)
    with pytest.raises(CardUnusable, match=rf"{cause}.*device\.backend=cpu"):
        choose_engine(None, None, machine)
    assert choose_engine("cpu", None, machine).backend == "cpu"
    machine.make_default("cpu")
    assert choose_engine(None, None, machine).backend == "cpu"


@pytest.mark.parametrize(
    ("host", "backend"),
    [
        (FakeHost().with_pci(0x8086, 0x9BC4, "0000:00:02.0"), "cpu"),
        (FakeHost("windows").with_adapter("", 0x9BC4, 0, 0x8086, ProviderName="Microsoft"), "cpu"),
        (FakeHost().with_amdgpu(0x1638, 90012, 2), "cpu"),
        (FakeHost().with_amdgpu(0x15BF, 110003, 16), "rocm"),
        (FakeHost().with_pci(0x1234, 0x1111), "cpu"),
        (FakeHost("windows").with_adapter("VMware SVGA 3D", 0x0405, 1, 0x15AD), "cpu"),
        (FakeHost(CUDA_VISIBLE_DEVICES="").with_nvidia("3080", "8.6", "580.65", 10240), "cpu"),
        (driverless().with_amdgpu(0x744C, 110000, 24), "rocm"),
    ],
)
def test_machine_with_no_better_device_is_not_refused(host, backend):
    assert choose_engine(None, None, Machine.detect(host)).backend == backend


def test_cpu_that_was_chosen_before_the_card_came_does_not_count():
    Machine.detect(FakeHost()).make_default("cpu")
    with pytest.raises(CardUnusable):
        choose_engine(None, None, Machine.detect(driverless()))


def test_card_is_used_once_it_is_mended():
    Machine.detect(driverless()).make_default("cpu")
    mended = Machine.detect(driverless().with_nvidia("4090", "8.9", "580.65", 24564))
    assert choose_engine(None, None, mended).backend == "cuda"


@pytest.mark.parametrize("host", [driverless(), hung(), FakeHost().with_pci(0x1002, 0x744C)])
def test_demo_says_why_and_runs_on_the_cpu(on, capsys, host):
    on(host)
    with reporting() as reporter:
        backend = demo_settings(reporter)["device"]["backend"]
    assert ensure_engine(backend, None).backend == "cpu"
    assert "driver" in capsys.readouterr().err


def test_training_does_not_set_the_cpu_up(on):
    on(driverless())
    with pytest.raises(CardUnusable):
        ensure_engine(None, None)


@pytest.mark.parametrize(("arguments", "terminal"), [([], False), (["--yes"], True), ([], True)])
def test_set_up_needs_a_yes_to_settle_for_the_cpu(on, monkeypatch, home, arguments, terminal):
    on(driverless())
    monkeypatch.setattr("impasto.cli.guided_setup.can_prompt", lambda: terminal)
    error = run(*arguments, answers="\n").exception
    assert isinstance(error, Refused)
    assert "setup --backend cpu" in error.remedy
    assert list(home.iterdir()) == []
