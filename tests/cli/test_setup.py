"""The terminal's side. uv installs stand-in wheels for real; the self-test is ours to decide."""

import json
import shutil
import sys

import pytest
from packaging.requirements import Requirement

from impasto.cli.setup import ensure_engine
from impasto.gui.state.preferences import Preferences, save_preferences
from impasto_installers.desktop_entry import entry_file
from impasto_installers.engines import choose_engine
from impasto_installers.project import Project
from impasto_system.errors import ImpastoError
from tests.support.fake_wheels import write_wheel
from tests.support.package_site import site  # noqa: F401
from tests.support.setup_command import (
    on,  # noqa: F401
    run,
)
from tests.support.setup_machines import (
    GTX_1080,
    RTX_4090,
    amd_on_windows,
    machine,
    set_up,
    torch_of,
)

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("backend", ["cpu", "cuda", "mps", "rocm", "xpu", "zluda"])
def test_dry_run_works_for_any_backend_and_changes_nothing(impasto, home, backend):
    result = impasto("setup", "--backend", backend, "--arch", "gfx1100", "--dry-run", "--json")
    assert json.loads(result.stdout)["backend"] == backend
    assert list(home.iterdir()) == []


def test_dry_run_finds_the_sdk_on_any_system(impasto, tmp_path):
    amd_on_windows(tmp_path)
    result = impasto(
        "setup", "--backend=zluda", "--hip-sdk=sdk", "--dry-run", "--json", cwd=tmp_path
    )
    sdk = json.loads(result.stdout)["hip_sdk"]
    assert (sdk["version"], sdk["hiprtc"]) == ("6.2", str(tmp_path / "sdk/bin/hiprtc0602.dll"))


def test_says_what_it_found_and_what_it_costs_before_asking(on, site):
    on(machine(RTX_4090), terminal=True)
    result = run("--backend", "cuda", answers="n\nn\n")
    before_question = result.stderr.partition("Set up NVIDIA CUDA?")[0]
    for part in ("RTX 4090", "runs on CUDA", "2.50.0+cu130", "Download", "GiB free"):
        assert part in before_question
    assert result.exception.exit_status == 2
    assert site.requests == []


def test_json_is_the_only_output(on):
    on(machine(RTX_4090))
    result = json.loads(run("--json").stdout)
    assert result["python"] == str(choose_engine(None, None).python)


def test_card_that_runs_would_pass_over_is_not_called_the_one_in_use(on):
    on(machine(RTX_4090, GTX_1080))
    assert "GTX 1080, add `--set device.gpu=1`" in run("--gpu", "1").stdout


def test_without_a_terminal_a_run_sets_up_what_it_needs(on):
    on(machine(RTX_4090))
    assert torch_of(ensure_engine(None, None)) == "2.50.0+cu130"


def test_repair_downloads_again_and_says_so(on, site):
    old = set_up(on(machine(RTX_4090)))
    site.requests.clear()
    assert "Download" in run("--repair").stderr
    assert any(path.startswith("/cu130/torch/torch-") for path in site.requests)
    assert choose_engine(None, None).python != old.python


def test_second_build_is_tried_and_kept_to(on, site):
    on(machine(RTX_4090))
    shutil.rmtree(site.folder / "cu130")
    assert torch_of(ensure_engine(None, None)) == "2.50.0+cu126"
    site.requests.clear()
    assert run().exit_code == 0
    assert site.requests == []


def test_zluda_is_never_fetched_unasked(on, site, tmp_path):
    on(amd_on_windows(tmp_path), failing=["rocm"])
    with pytest.raises(ImpastoError, match="only if you agree"):
        ensure_engine(None, None)
    assert "/zluda.zip" not in site.requests


def test_zluda_is_offered_when_rocm_fails_its_test(on, site, tmp_path):
    on(amd_on_windows(tmp_path), failing=["rocm"], terminal=True)
    said = run(answers="\n\ny\n").stderr
    assert said.index("numbers are wrong") < said.index("MIT or") < said.index("Download ZLUDA")
    assert choose_engine(None, None).backend == "zluda"


def test_pressing_enter_is_no_consent(on, site, tmp_path):
    on(amd_on_windows(tmp_path), terminal=True)
    assert run("--backend", "zluda", answers="\n\n").exception.exit_status == 2
    assert site.requests == []


def test_yes_never_settles_for_the_cpu(on):
    on(machine(RTX_4090), failing=["cuda"])
    result = run("--yes")
    assert result.exception.exit_status == 1
    assert "setup --backend cpu" in result.exception.remedy


def test_user_may_settle_for_the_cpu(on):
    on(machine(RTX_4090), failing=["cuda"], terminal=True)
    assert run(answers="\nn\ny\n").exit_code == 0
    assert choose_engine(None, None).backend == "cpu"


def test_one_run_on_the_cpu_does_not_make_it_the_default(on):
    on(machine(RTX_4090))
    assert ensure_engine("cpu", None).backend == "cpu"
    assert ensure_engine(None, None).backend == "cuda"


def test_card_that_only_its_owner_can_name_is_used(on):
    unseen = on(machine())
    unseen.host.preferences["arch"] = "gfx1100"
    assert run("--backend", "rocm").exit_code == 0
    assert choose_engine(None, None, machine()).backend == "rocm"


@pytest.mark.skipif(sys.platform != "linux", reason="Desktop entries are Linux's")
def test_desktop_entry_is_offered_and_never_made_unasked(on, monkeypatch):
    on(machine(), terminal=True)
    monkeypatch.setenv("DISPLAY", ":9")
    assert "applications menu" not in run("--yes").stderr
    assert "applications menu?" in run(answers="\n").stderr
    assert not entry_file().exists()
    assert run(answers="y\n").exit_code == 0
    assert entry_file().exists()
    assert "applications menu" not in run().stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--system windows", "--system is of no use without --download"),
        ("--download f --backend cpu --dry-run", "--dry-run is of no use with --download"),
        ("--desktop-entry --backend cpu", "--backend is of no use"),
        ("--backend cuda --zluda f", "--zluda is of no use to the cuda backend"),
        ("--download f", "needs to know the other machine's backend"),
        ("--download f --backend rocm --system linux", "depend on the card"),
        ("--download f --backend zluda --system linux", "does not run on linux"),
        ("--download f --backend zluda --system windows", "only if you agree"),
        ("--download f --backend cuda --system linux --torch 1.0", "no PyTorch 1.0"),
    ],
)
def test_options_that_cannot_work_are_refused(on, site, tmp_path, monkeypatch, arguments, cause):
    on(machine())
    monkeypatch.chdir(tmp_path)
    assert cause in run(*arguments.split()).exception.cause
    assert not site.requests
    assert not (tmp_path / "f").exists()


def test_folder_filled_here_sets_up_a_machine_with_no_network(on, site, tmp_path):
    on(machine())
    folder = str(tmp_path / "stick")
    filled = run("--download", folder, "--backend=cuda", "--torch=2.50.0+cu126")
    assert "will need Python 3.12" in filled.stderr
    site.requests.clear()
    on(machine(GTX_1080))
    assert json.loads(run("--wheels", folder, "--json").stdout)["download_mib"] == 0
    assert torch_of(choose_engine(None, None)) == "2.50.0+cu126"
    assert site.requests == []


def test_update_keeps_the_variant_of_torch_and_the_settings(on, site, home, monkeypatch):
    on(machine(RTX_4090))
    (site.folder / "cu130").rename(site.folder / "away")
    old = ensure_engine(None, None)
    (site.folder / "away").rename(site.folder / "cu130")
    save_preferences(Preferences(welcomed=True))
    settings = {file: file.read_bytes() for file in home.glob("*.*")}
    before = Project.requirements
    monkeypatch.setattr(
        Project, "requirements", lambda *given: [*before(*given), Requirement("brush")]
    )
    write_wheel(site.folder / "pypi/brush", "brush", "1")
    new = ensure_engine(None, None)
    assert (new.python != old.python, torch_of(new)) == (True, "2.50.0+cu126")
    assert len(settings) >= 2
    assert {file: file.read_bytes() for file in settings} == settings


def test_update_is_installed_and_a_failed_one_is_survived(on, site, monkeypatch):
    old = set_up(on(machine(RTX_4090)))
    before = Project.requirements
    brush = Requirement("brush")
    monkeypatch.setattr(Project, "requirements", lambda *given: [*before(*given), brush])
    assert ensure_engine(None, None) == old
    write_wheel(site.folder / "pypi/brush", "brush", "1")
    new = ensure_engine(None, None)
    assert new.python != old.python
    assert torch_of(new) == "2.50.0+cu130"
