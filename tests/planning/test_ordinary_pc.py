"""Plans for the machines that most users have."""

import pytest

from impasto.models import lookup
from impasto.models.hub import download
from impasto.models.single_file.reading import blueprint_folder
from impasto.planning import footprint, forecast, hardware
from impasto.planning.forecast import describe_workload, require_fit_before_download
from impasto.planning.hardware import Hardware
from impasto.planning.planner import DoesNotFit, choose_plan
from impasto.planning.resolve import resolve_recipe
from impasto.settings.overrides import parse_assignments
from impasto_backends.detection import find_gpus
from impasto_backends.gpu import Gpu
from impasto_backends.registry import get_backend
from impasto_installers.machine import Machine
from tests.support.machines import FakeHost

WINDOWS = FakeHost("windows")


@pytest.fixture
def plan_on(monkeypatch):
    def plan(model, gpu, ram, free, *assignments, backend="rocm", host=WINDOWS):
        monkeypatch.setattr(hardware, "total_ram_gib", lambda: ram)
        spec, settings = resolve_recipe(parse_assignments([f"model.source={model}", *assignments]))
        policy = get_backend(backend).policy(host, gpu)
        card = Hardware(host, gpu).budget(policy, settings, gpu.memory_mib / 1024 - 1, free)
        work = describe_workload(spec, settings)
        return work, choose_plan(work, settings, card)

    return plan


def radeon(gib, arch="gfx1102", **facts):
    return Gpu(vendor="amd", arch=arch, memory_mib=gib * 1024, **facts)


@pytest.mark.parametrize(
    ("model", "weights"),
    [("sdxl", "full"), ("z-image", "int8"), ("flux2-klein-4b", "full"), ("flux1-dev", "nf4")],
)
def test_8_gb_of_vram_and_16_of_ram_train_these(plan_on, model, weights):
    work, plan = plan_on(model, radeon(8), 16, 9.5)
    assert plan.weights == weights
    assert footprint.ram_gib(work, plan) <= 9.5


@pytest.mark.parametrize(("model", "vram", "ram"), [("flux1-dev", 12, 32), ("qwen-image", 24, 64)])
def test_windows_is_never_asked_to_pin_half_of_its_ram(plan_on, model, vram, ram):
    asked = "memory.weights=full", "memory.stream=1"
    for settings in ((), asked):
        work, plan = plan_on(model, radeon(vram), ram, ram - 4, *settings)
        assert not plan.overlap or footprint.held_in_ram_gib(work, plan) < ram / 2
    assert not plan.graph
    assert plan_on(model, radeon(vram), ram, ram - 4, *asked, host=FakeHost("linux"))[1].overlap


def test_integrated_graphics_have_their_shared_memory_only_once(plan_on):
    strix_halo = radeon(20, "gfx1151", integrated=True)
    work, plan = plan_on("flux1-dev", strix_halo, 32, 20)
    assert footprint.vram_gib(work, plan) - 4 + footprint.ram_gib(work, plan) <= 20
    with pytest.raises(DoesNotFit, match="of RAM"):
        plan_on("flux1-dev", strix_halo, 32, 20, "memory.weights=full")
    assert plan_on("flux1-dev", radeon(20), 32, 20, "memory.weights=full")


def test_a_carve_out_under_linux_is_not_taken_from_the_ram(plan_on):
    host = FakeHost().with_amdgpu(0x1586, 110501, 16, mem_info_vram_total=str(16 * 2**30))
    (gpu,) = find_gpus(host)
    assert gpu.integrated
    assert plan_on("flux1-dev", gpu, 15, 10, host=host)[1].weights == "int8"


@pytest.mark.parametrize(
    ("gpu", "gib"),
    [
        (radeon(8), 8),
        (Gpu(vendor="amd", memory_mib=512, integrated=True), 16),
        (Gpu(vendor="apple", memory_mib=32 * 1024, integrated=True), 24),
    ],
)
def test_a_forecast_goes_by_what_the_runtime_will_offer(monkeypatch, gpu, gib):
    monkeypatch.setattr(hardware, "total_ram_gib", lambda: 32)
    assert Hardware(WINDOWS, gpu).total_vram_gib() == gib


def test_the_users_limit_on_ram_and_a_vae_on_the_cpu_are_planned_for(plan_on):
    work, plan = plan_on("flux1-dev", radeon(12), 64, 60, "device.ram_gib=12")
    assert footprint.ram_gib(work, plan) <= 12
    _, plan = plan_on("sdxl", radeon(8), 16, 7, "memory.vae_on_cpu=true")
    assert (plan.vae, plan.tile_autoencoder) == ("cpu", True)


@pytest.mark.parametrize("model", ["qwen-image", "z-image"])
def test_what_cannot_fit_is_refused_before_its_download(monkeypatch, model):
    spec, settings = resolve_recipe({"model": {"source": model}})
    monkeypatch.setattr(download, "fetch_description", lambda _: blueprint_folder(spec))
    monkeypatch.setattr(download, "is_downloaded", lambda _: False)
    monkeypatch.setattr(forecast, "free_ram_gib", lambda: 9.5)
    monkeypatch.setattr(Machine, "detect", lambda: Machine(WINDOWS, (radeon(8, name="RX 7600"),)))
    assert lookup.needs_download(model, settings.model)
    if model == "z-image":
        require_fit_before_download(settings, lambda _: None)
        return
    with pytest.raises(DoesNotFit, match=r"GiB of RAM.*Nothing was downloaded"):
        require_fit_before_download(settings, lambda _: None)
