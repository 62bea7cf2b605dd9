import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from impasto_installers import engines, environments
from impasto_installers.engines import NotSetUp, OutOfDate, choose_engine
from impasto_installers.environments import TorchBuild
from impasto_installers.installation import propose
from impasto_installers.project import Project
from impasto_system.errors import Refused
from tests.support.setup_machines import GTX_1080, RTX_4090, amd_on_windows, ask, machine, set_up

NVIDIA = machine(RTX_4090)


@pytest.mark.parametrize(
    ("kind", "gpus", "asked", "backend"),
    [
        ("cpu", (), None, "cpu"),
        ("cuda", (), None, "cpu"),
        ("cuda", (RTX_4090,), None, "cuda"),
        ("cpu", (RTX_4090,), "cpu", "cpu"),
        ("cpu", (RTX_4090,), None, None),
        ("rocm", (RTX_4090,), None, None),
    ],
)
def test_this_interpreter_trains_where_its_torch_allows(monkeypatch, kind, gpus, asked, backend):
    monkeypatch.setattr(engines, "read_torch_build", lambda _: TorchBuild("2.50.0", kind))
    if backend is None:
        with pytest.raises(NotSetUp, match=r"RTX 4090.* setup`.*device.backend=cpu"):
            choose_engine(asked, None, machine(*gpus))
    else:
        engine = choose_engine(asked, None, machine(*gpus))
        assert (engine.python, engine.backend) == (Path(sys.executable), backend)


def test_choosing_does_not_import_torch():
    code = (
        "import sys; from impasto_installers.engines import choose_engine;"
        "print(choose_engine('cpu', None).device_key, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "cpu False\n"


@pytest.mark.parametrize(
    ("backend", "gpu", "message"),
    [
        ("cdua", None, "no backend 'cdua'"),
        (None, 2, "no GPU 2"),
        ("cpu", 2, "no GPU 2"),
        (None, -1, "no GPU -1"),
        ("rocm", 0, "cannot drive"),
        ("rocm", None, "No AMD card"),
        (None, 1, "needs driver"),
    ],
)
def test_what_set_up_cannot_mend_is_refused(backend, gpu, message):
    with pytest.raises(Refused, match=message) as caught:
        choose_engine(backend, gpu, machine(RTX_4090, replace(GTX_1080, driver="470.1")))
    assert not isinstance(caught.value, NotSetUp)


def test_one_card_has_one_key_under_both_backends(site, tmp_path):
    amd = amd_on_windows(tmp_path)
    rocm, zluda = set_up(amd, "rocm"), set_up(amd, "zluda", consent=True)
    assert rocm.device_key == zluda.device_key
    assert re.fullmatch(r"[a-z0-9-]+", rocm.device_key)
    assert choose_engine(None, None, amd) == rocm
    amd.make_default("zluda")
    assert choose_engine(None, None, amd) == zluda


def test_cpu_stands_in_for_a_card_only_when_chosen_knowingly(site):
    cpu = set_up(machine())
    machine().make_default("cpu")
    with pytest.raises(NotSetUp):
        choose_engine(None, None, NVIDIA)
    NVIDIA.make_default("cpu")
    assert choose_engine(None, None, NVIDIA) == cpu
    assert propose(NVIDIA)[0].choice.backend == "cuda"


def test_card_that_the_build_was_not_chosen_for_needs_set_up(site):
    set_up(NVIDIA)
    with pytest.raises(NotSetUp, match="GTX 1080"):
        choose_engine(None, None, machine(GTX_1080))


@pytest.mark.parametrize("damage", ["python", "torch", "record"])
def test_damage_is_noticed(site, damage):
    engine = set_up(NVIDIA)
    environment = environments.current_environment("cuda")
    if damage == "python":
        engine.python.unlink()
    elif damage == "torch":
        shutil.rmtree(environment.site_packages / "torch")
    else:
        (environment.folder.parent / "cuda.json").write_text('{"format": 1, "fol')
    with pytest.raises(NotSetUp):
        choose_engine(None, None, NVIDIA)


def test_record_of_a_later_release_is_refused(home):
    (home / "environments").mkdir()
    (home / "environments/cuda.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(Refused, match="Update Impasto"):
        choose_engine(None, None, NVIDIA)


def installed_wheel(folder, version, requires=""):
    files = {
        "impasto/__init__.py": f"__version__ = {version!r}",
        "impasto-1.dist-info/METADATA": f"Name: impasto\nVersion: 1\n{requires}",
    }
    record = "".join(f"{name},sha256={version},1\n" for name in files)
    for name, text in (files | {"impasto-1.dist-info/RECORD": record}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return Project(importlib.metadata.PathDistribution(folder / "impasto-1.dist-info"))


def test_engine_follows_an_update_of_impasto(site, tmp_path, monkeypatch):
    set_up(NVIDIA)
    for version in ("new", "newer"):
        updated = installed_wheel(tmp_path / version, version)
        monkeypatch.setattr(engines, "running_project", lambda updated=updated: updated)
        engine = choose_engine(None, None, NVIDIA)
        assert ask(engine, "import impasto; print(impasto.__version__)") == version


def test_update_that_needs_other_packages_says_so(site, tmp_path, monkeypatch):
    engine = set_up(NVIDIA)
    needs = "Requires-Dist: diffusers>=10000; extra == 'train'\nRequires-Dist: ruff; extra == 'dev'"
    monkeypatch.setattr(engines, "running_project", lambda: installed_wheel(tmp_path, "2", needs))
    with pytest.raises(OutOfDate, match=r"lacks diffusers>=10000\. ") as caught:
        choose_engine(None, None, NVIDIA)
    assert caught.value.engine == engine
